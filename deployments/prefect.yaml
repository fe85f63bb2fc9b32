# For those who keep their deployments in Prefect's own format:
#   prefect deploy --all --prefect-file deployments/prefect.yaml
# The pools must exist; `fusebench serve --pool KIND` makes its own. These deployments take `config` and
# `set`. Those that `fusebench deploy` registers also get a form with a field for each setting.
name: fusebench

# fusebench is installed on the workers, so there is no code to fetch.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: /

deployments:
  - name: sana-video
    entrypoint: fusebench.flows.deployed.job
    parameters:
      config: sana-video
    work_pool:
      name: fusebench-cpu

  - name: sana-video-upstream
    entrypoint: fusebench.flows.deployed.job
    parameters:
      config: sana-video-upstream
    work_pool:
      name: fusebench-npu
    schedules:
      - slug: nightly
        cron: "0 1 * * *"
        timezone: Asia/Shanghai

  - name: tf-autofuse-ge
    entrypoint: fusebench.flows.deployed.job
    parameters:
      config: tf-autofuse-ge
    work_pool:
      name: fusebench-npu
    schedules:
      - slug: nightly
        cron: "0 4 * * *"
        timezone: Asia/Shanghai
