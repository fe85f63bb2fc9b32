import pytest

from fusebench.config.loading import load_config
from fusebench.config.validation import check_files
from fusebench.config.workload import merged
from fusebench.errors import InputError


@pytest.fixture
def load(tmp_path):
    (tmp_path / "infer.py").touch()

    def read(workload, variant="{name: control}"):
        keys = "".join(f"  {line}\n" for line in workload.splitlines())
        (tmp_path / "job.yaml").write_text(f"workload:\n  kind: command\n{keys}variants:\n  - {variant}\n")
        return load_config(tmp_path / "job.yaml")

    return read


def test_arguments_keep_the_spelling_that_was_typed(load):
    params = load("command: [sh, 007, 1.10, 1e-3, no, {output}, 'True']").workload.params
    assert params["command"] == ["sh", "007", "1.10", "1e-3", "no", "{output}", "True"]


def test_one_line_is_split_as_a_shell_would_split_it(load):
    params = load("command: |\n  sh -c 'a | b' \\\n    --prompt \"R&D; 猫\"").workload.params
    assert params["command"] == ["sh", "-c", "a | b", "--prompt", "R&D; 猫"]


def test_the_config_s_folder_is_remembered_for_both_sides_wherever_the_run_starts(load, tmp_path):
    config = check_files(load("command: ['{python}', infer.py]", "{name: fused, args: [--fused]}"))
    assert config.variants[0].params == {"args": ["--fused"]}
    assert merged(config.workload.params, config.variants[0].params)["config_dir"] == str(tmp_path)


def test_a_preset_s_command_starts_in_the_working_directory():
    assert check_files(load_config("command")).workload.params["config_dir"] is None
    assert check_files(load_config("profile")).cwd is None


def test_a_profile_starts_beside_its_file(tmp_path):
    (tmp_path / "job.yaml").write_text("flow: profile\ncommand: sh\n")
    assert load_config(tmp_path / "job.yaml").cwd == str(tmp_path)


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ("command: sh infer.py | tee log", "No shell is involved"),
        ("command: sh infer.py $STEPS", "No shell is involved"),
        ("command: [sh, infer.py, '>', log]", "No shell is involved"),
        ("command: DEBUG=1 sh", "under 'env'"),
        ("command: sh 'infer.py", "no closing quotation"),
        ("command: []", "name the program"),
        ("command: [sh, --skip_save, True]", "Put it in quotes"),
        ("command: ['{python}', infre.py]", "Did you mean 'infer.py'"),
        ("command: [infer.py]", "Write python infer.py"),
        ("command: [sh infer.py]", "an item of its own"),
        ("command: [sh]\ncwd: nowhere", "does not exist"),
        ("command: [sh]\nmetric: {key: t}", "unit: this key is required"),
        ("command: [sh]\nmetric: {unit: s}", "either 'pattern'"),
        ("command: [sh]\nmetric: {pattern: 'took', unit: s}", "one pair of brackets"),
        ("command: [sh]\nmetric: {pattern: '(', unit: s}", "not a regular expression"),
        ("command: [sh]\nmetric: {regex: '(.)', unit: s}", "Valid here: pattern"),
    ],
)
def test_a_mistake_is_refused_with_its_fix(load, workload, message):
    with pytest.raises(InputError, match=message):
        load(workload)
