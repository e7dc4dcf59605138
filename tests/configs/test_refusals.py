import subprocess
import sys

import pytest

MODEL = "backend.model=some/model"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["backend.torch_dtyp=float16"], ["backend.torch_dtyp", "Did you mean torch_dtype?"]),
        (["+backend.torch_dtyp=float16"], ["backend.torch_dtyp", "Did you mean torch_dtype?"]),
        (["bakend.seed=1"], ["bakend", "Did you mean backend?"]),
        (["scenario.input_shapes.batch=2"], ["scenario.input_shapes.batch", "batch_size"]),
        (["backend.torch_dtype=float17"], ["backend.torch_dtype=float17", "float32, float16, bfloat16, auto"]),
        (["backend.device=gpu"], ["backend.device", "cpu, cuda, cuda:N, mps"]),
        (["quantization=nf4"], ["quantization=nf4", "bnb_8bit", "bnb_nf4"]),
        (["backend=tensorrt"], ["backend=tensorrt", "pytorch"]),
        (["model=org/name"], ["backend.model=org/name"]),
        (["scenario.iterations=many"], ["scenario.iterations=many", "whole number"]),
        (["scenario.iterations=0"], ["scenario.iterations", "1 or more"]),
        (["scenario.iterations=2.5"], ["whole number"]),
        (["scenario.iterations=null"], ["scenario.iterations=null"]),
        (["scenario.duration=inf"], ["scenario.duration"]),
        (["scenario.memory=maybe"], ["true or false"]),
        (["scenario.warmup_runs=soon"], ["auto"]),
        (["scenario.input_shapes=4"], ["scenario.input_shapes", "batch_size"]),
        (["backend.seed.low=1"], ["backend.seed holds one value"]),
        (["scenario.latency=false", "scenario.memory=false"], ["both false"]),
        (["scenario.new_tokens=32", "scenario.generate_kwargs.max_new_tokens=8"], ["new_tokens=32", "differ"]),
        (["scenario.generate_kwargs.max_length=8"], ["scenario.new_tokens"]),
        (["backend.model_kwargs.torch_dtype=float16"], ["backend.torch_dtype"]),
        (["quantization=bnb_8bit", "quantization.load_in_4bit=true"], ["Exactly one", "load_in_4bit=false"]),
        (
            ["quantization=bnb_nf4", "backend.torch_dtype=bf16", "quantization.torch_dtype=fp16"],
            ["bfloat16", "float16"],
        ),
        (["quantization.bnb_4bit_quant_type=nf4"], ["not a key of quantization=none", "quantization=bnb"]),
        (["launcher=inline", "launcher.timeout=3"], ["launcher.timeout", "launcher=process"]),
        (["launcher=inline", "scenario.trials=2"], ["fresh process"]),
        (["launcher.python=/no/such/python"], ["launcher.python"]),
        (["backend._target_=os.system"], ["must name a subclass"]),
        (["backend.model=null"], ["No model is set"]),
        (["backend.seed=1,2"], ["Add -m"]),
        (["backend.seed=[1"], ["backend.seed=[1", "cannot be read"]),
        (["backend.seed=${nowhere}"], ["nowhere"]),
        (["--config-name=llama_bmb"], ["llama_bmb", "Did you mean llama_bnb?"]),
        (["--config-name=no/such/llama_bnb.yaml"], ["no/such/llama_bnb.yaml does not exist"]),
        (["--config-dir=/no/such/folder"], ["/no/such/folder"]),
        (["quantization.name=bnb_4bit"], ["only a label", "quantization=bnb_4bit"]),
        (["quantization={name:bnb_4bit}"], ["mislabel", "quantization=bnb_4bit"]),
        (["hydra.job.env_copy=[NO_SUCH_VARIABLE]"], ["NO_SUCH_VARIABLE"]),
        (["--frobnicate"], ["--frobnicate", "--help"]),
        (["--run", "-m"], ["--run", "cannot go together"]),
        (["backend.seed=" + "[" * 2000], ["32 levels"]),
        (["backend.seed=" + "9" * 5000], ["backend.seed", "100 digits"]),
        (["-m", f"backend.seed=range({'9' * 400})"], ["100 digits"]),
        (["launcher.memory_limit=1e999"], ["512MiB"]),
        (["model=llama_tiny", "model.num_hidden_layers=1000000"], ["limit is 2,000 layers"]),
        (["model=starcoder2_tiny", "model.num_hidden_layers=1e6"], ["limit is 2,000 layers"]),
        (["model.overrides.text_config.num_hidden_layers=1000000"], ["num_hidden_layers", "limit is 2,000 layers"]),
        (["model.overrides.n_layer=1000000"], ["n_layer", "limit is 2,000 layers"]),
        (["backend=vllm"], ["backend vllm is not supported"]),
        (["shwo"], ["neither a command nor an override"]),
        (["-m", "backend.torch_dtype=float16,flaot32"], ["flaot32"]),
        (["-m", "backend.seed=range(1,1000000000000)"], ["limit is 10,000"]),
        (["-m", "backend.seed=range(200)", "scenario.iterations=range(1,201)"], ["40,000 points"]),
        (["-m", "backend.seed=range(5,5)"], ["no points"]),
        (["-m", "scenario.duration=interval(0,1)"], ["no fixed values"]),
        (["hydra/launcher=submitit_local"], ["Add -m"]),
    ],
)
def test_a_refusal_names_the_cause_and_writes_nothing(bench, arguments, words):
    run = bench(MODEL, *arguments)
    assert (run.code, run.out) == (2, "")
    assert all(word in run.err for word in words), run.err
    assert "Traceback" not in run.err and not run.folder.exists()


def test_help_and_refusals_import_no_ml_library(tmp_path):
    script = f"""
import contextlib, sys
from steadybench.cli.main import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert "hydra" not in sys.modules
assert main(["{MODEL}", "backend.torch_dtyp=1"]) == 2
assert main(["{MODEL}", "quantization=bnb"]) == 2
assert main(["plan", "--no-estimates", "--config-name=llama_bnb"]) == 0
assert main(["--config-name=llama_bnb", "--cfg", "job"]) == 0
assert not {{"torch", "transformers", "numpy"}} & sys.modules.keys()
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "bnb_nf4" in done.stdout
