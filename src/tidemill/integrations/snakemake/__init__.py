"""`snakemake --executor tidemill`: runs each job of a workflow as a job of Tidemill."""
