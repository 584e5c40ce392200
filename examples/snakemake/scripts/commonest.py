from collections import Counter
from pathlib import Path

job = snakemake  # noqa: F821 - Snakemake defines it
totals = Counter()
for path in job.input:
    for line in Path(path).read_text().splitlines():
        count, word = line.split()
        totals[word] += int(count)
lines = [f"{word} {count}\n" for word, count in totals.most_common(job.params.words)]
Path(job.output[0]).write_text("".join(lines))
