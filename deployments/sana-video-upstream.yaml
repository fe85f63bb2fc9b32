# Read by `fusebench serve` and `fusebench deploy`. The keys are in docs/unattended.md.
config: sana-video-upstream
schedules:
  - name: nightly
    cron: "0 1 * * *"
    timezone: Asia/Shanghai
    # To follow upstream rather than the preset's pinned commit:
    # set: {source.ref: main}
