_target_: exported.ExportedConfig
