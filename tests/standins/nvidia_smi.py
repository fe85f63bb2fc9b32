"""Usage: nvidia_smi.py GPUS.json ARGUMENT... It answers the CSV queries, and refuses unknown fields."""

import argparse
import json
import sys
from pathlib import Path

GPU_FIELDS = {"index", "uuid", "name", "driver_version", "utilization.gpu", "temperature.gpu", "power.draw"}
GPU_FIELDS |= {"memory.used", "memory.total"}
APP_FIELDS = {"pid", "process_name", "used_memory"}


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("gpus", type=Path)
    query = parser.add_mutually_exclusive_group(required=True)
    query.add_argument("--query-gpu")
    query.add_argument("--query-compute-apps")
    parser.add_argument("--format", required=True, choices=["csv,noheader,nounits"])
    parser.add_argument("-i")
    asked = parser.parse_args()
    gpus = [gpu for gpu in json.loads(asked.gpus.read_text()) if asked.i in (None, gpu["uuid"])]
    if not gpus:
        sys.exit("No devices were found")
    fields = (asked.query_gpu or asked.query_compute_apps).split(",")
    for field in set(fields) - (GPU_FIELDS if asked.query_gpu else APP_FIELDS):
        sys.exit(f'Field "{field}" is not a valid field to query.')
    for row in gpus if asked.query_gpu else [app for gpu in gpus for app in gpu.get("apps", ())]:
        print(", ".join(str(row.get(field, "[N/A]")) for field in fields))


if __name__ == "__main__":
    main()
