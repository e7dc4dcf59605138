from steadybench.cli.main import main

raise SystemExit(main())
