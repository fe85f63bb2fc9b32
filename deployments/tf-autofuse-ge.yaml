# Read by `fusebench serve` and `fusebench deploy`. The keys are in docs/unattended.md.
config: tf-autofuse-ge
# set:
#   python: /path/to/python3.7
#   capture.script: /path/to/train.py
schedules:
  - name: nightly
    cron: "0 4 * * *"
    timezone: Asia/Shanghai
