"""Stands in for nvidia-smi on test machines of GPU types. It knows -L, -i and --query-gpu.

Headers, units, refusals and exit codes follow driver 580.178.04 on an H100.
"""

import argparse
import json
import sys

DRIVER = "580.178.04"
# That card is sold as 81,920 MiB. It reports 81,559, of which 81,079 are free when nothing runs.
REPORTED_SHARE = 81559 / 81920
FREE_SHARE = 81079 / 81920
UNITS = {"memory.total": "MiB", "memory.free": "MiB", "memory.used": "MiB", "utilization.gpu": "%"}


def _fields(index, card):
    return {
        "index": index,
        "name": card["name"],
        "gpu_name": card["name"],
        "uuid": f"GPU-00000000-0000-0000-0000-{index:012}",
        "driver_version": DRIVER,
        "memory.total": round(card["memory_mib"] * REPORTED_SHARE),
        "memory.free": round(card["memory_mib"] * FREE_SHARE),
        "memory.used": 0,
        "utilization.gpu": 0,
        "mig.mode.current": "Disabled",
    }


def _refuse(message, exit_code):
    print(message)  # on stdout, where a careless reader would count it as a device
    sys.exit(exit_code)


def _query(devices, columns, form):
    for column in columns:
        if column not in devices[0]:
            _refuse(f'Field "{column}" is not a valid field to query.\n', 2)
    if "noheader" not in form:
        print(", ".join(f"{name} [{UNITS[name]}]" if name in UNITS else name for name in columns))
    units = {} if "nounits" in form else UNITS
    for device in devices:
        print(", ".join(f"{device[name]} {units.get(name, '')}".strip() for name in columns))


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id")
    parser.add_argument("--query-gpu")
    parser.add_argument("--format", default="csv")
    options, unknown = parser.parse_known_args()
    if unknown:
        _refuse(f"ERROR: Option {unknown[0]} is not recognized. Please run 'nvidia-smi -h'.\n", 255)
    if options.id and options.list_gpus:
        _refuse("ERROR: Option -i is not valid for this command. Please run 'nvidia-smi -h' for help.\n", 2)
    with open("/etc/gpus.json") as file:
        devices = [_fields(index, card) for index, card in enumerate(json.load(file))]
    if options.id:
        wanted = set(options.id.split(","))
        devices = [device for device in devices if wanted & {str(device["index"]), device["uuid"]}]
    if not devices:
        _refuse("No devices were found", 6)
    if options.query_gpu:
        _query(devices, options.query_gpu.split(","), options.format)
        return
    for device in devices:
        print(f"GPU {device['index']}: {device['name']} (UUID: {device['uuid']})")


if __name__ == "__main__":
    main()
