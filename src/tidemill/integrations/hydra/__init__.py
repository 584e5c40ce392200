"""What is behind `hydra/launcher=tidemill`. Hydra finds it through `hydra_plugins.tidemill_launcher`."""
