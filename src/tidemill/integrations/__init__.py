"""Ray, Dask, ClearML, Snakemake and Hydra on Tidemill's machines."""
