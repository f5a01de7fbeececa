"""The error messages for invalid options and suite files."""

import pytest

from benchmarks import run, train
from benchmarks.console import run_command
from tests.helpers.suites import load_suite_arguments


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--methods [playvirtal]", "Did you mean 'playvirtual'"),
        ("--tasks [cartpole-swingp]", "Did you mean 'cartpole-swingup'"),
        ("--model.batch_sise 3", "Did you mean 'model.batch_size'"),
        ("--batch_size 3", "Did you mean 'model.batch_size'"),
        ("--wokers 2", "Did you mean 'workers'"),
        ("--dry-run", "Did you mean 'dry_run'"),
        ("--config configs/smok.yaml", "Did you mean 'configs/smoke.yaml'"),
        ("--methods [rainbow]", "rainbow does not run on dmc tasks"),
        ("--model.batch_size 0", "batch_size must be at least 1, not 0"),
        ("--model.batch_size many", 'model.batch_size must be int, not "many"'),
        ("--model.discount .nan", "discount must be between 0 and 1"),
        ("--model.cycle_metric pixel", "projection"),
        ("--model.crop_size 200", "crop_size must be between 1 and 100"),
        ("--model.strides [9,9,9]", "too small"),
        ("--model.horizon 200", "the episode time limit is 125"),
        ("--model 3", "model"),
        ("--steps 100", "multiple of cartpole-swingup's action repeat, 8: try 104"),
        ("--steps 8_000_000_000 --data.capacity 1_000_000_000", "The replay buffer needs"),
        ("--seeds [1,x]", "integers"),
        ("--seeds [1,", "Malformed YAML in --seeds"),
        ("--seeds 1 2", "Write a list as one argument"),
        ("--variants [wide]", "Unknown variant 'wide'"),
        ("--grid.model.horizon [1,2] --model.horizon 3", "The grid varies model.horizon"),
        ("--trainer.devices 3", "model.batch_size=8 is not divisible by 3 devices"),
        ("--trainer.devices 2 --tasks pendulum --methods pets", "PETS has no minibatch to shard"),
        ("--tasks ant --methods bmpo --model.beta [5,1,0,1]", "e0 < e1"),
        ("--tasks ant --methods bmpo --model.rollouts 10000000 --model.forward_length 9000", "buffer needs"),
        ("--tasks Pendulm-v1", "Did you mean 'Pendulum-v1'"),
        ("--tasks nowhere:Env-v0", "No module named 'nowhere'"),
        ("--tasks a:b:Env-v0", "as in package:Env-v0"),
        ("--tasks Pendulum-v1 --env.options 3", "env.options must be a mapping"),
        ("--tasks CartPole-v1 --methods [spr]", "states and discrete actions. Supported methods: rainbow"),
        ("--tasks Pendulum-v1 --methods spr", "Supported methods: bmpo"),
        ("--tasks Pendulum-v1 --env.termination_rule math.fallen", "Cannot import the termination rule"),
        ("--seeds 1:30", "integers"),
        ("--seeds [1,true]", "integers"),
        ("--seeds [1,2] --seed 3", "'seeds' is set twice"),
        ("--steps 4:00", 'steps must be numeric, not "4:00"'),
        ("--model.strides [2,1:1]", "model.strides must be numeric"),
        ("--model.hidden_dim null", "model.hidden_dim cannot be null"),
        ("--steps null", "steps cannot be null"),
        ("--model.views true", "model.views cannot be true"),
        ("--threads all", 'threads must be int or null, not "all"'),
        ("--workers 0", "workers must be a positive integer or 'auto'"),
        ("--paper_scale no", "paper_scale must be true or false"),
        ("--smoke false", "smoke must be true or absent"),
        ("--speed speed.json", "--speed requires --dry_run"),
        ("--dry_run=false", "takes no value"),
        ("--methods []", "non-empty list"),
        ("--grid.method [spr]", "grid cannot set 'method'"),
        ("--grid.task [pong]", "grid cannot set 'task'"),
        ("--grid.seed [1,2]", "grid cannot set 'seed'"),
        ("--grid.model.horizon []", "grid.model.horizon has no values"),
        ("--variants.a.steps 8 --variants [a]", "both with a value and with a subkey"),
        ("--variants.a.seed 5", "variants.a cannot set 'seed'"),
        ("--variants.spr.model.horizon 2", "'spr' runs playvirtual"),
        ("--only.dmc.method spr", "only.dmc cannot set 'method'"),
        ("--only.atari/bmpo.steps 8", "can match no run"),
        ("--only.dmc/pong.steps 8", "can match no run"),
        ("--only.spr/curl.steps 8", "can match no run"),
        ("--only.dmc.model.critic_tau 7", "critic_tau must be between 0 and 1"),
        ("--data.steps 80", "data.steps is derived from steps"),
        ("--env.name finger-spin", "env.name is derived from task"),
        ("--model.spec.actions 3", "Unknown option"),
        ("--modle {}", "Unknown option"),
        ("--config configs", "Cannot read configs"),
        ("--slurm.partiton gpu", "Did you mean 'slurm.partition'"),
    ],
)
def test_invalid_option_prints_one_line_and_creates_no_output(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_command(run.main, ["--config=configs/smoke.yaml", f"--out={tmp_path}/out", *arguments.split()])
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert exit_info.value.code == 2
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [1\nb: 2", "line 2"),
        ("model: {horizon: 1}\nmodel: {sigma: 1}", "'model' is set twice"),
        ("- pong", "option: value"),
        ("model: {<<: {a: 1}, b: 1, b: 2}", "'b' is set twice"),
        ("steps: !!python/name:os.getcwd", "tag .* is not supported"),
        ("steps: !!int many", "not a valid int"),
    ],
)
def test_error_names_the_invalid_suite_file(text, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"bad.yaml.*{message}"):
        load_suite_arguments("--config", tmp_path / "bad.yaml")


def test_variant_with_path_traversal_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="is not a valid directory name"):
        train.main(["--task=pong", "--variant=../up", f"--out={tmp_path}/out"])
