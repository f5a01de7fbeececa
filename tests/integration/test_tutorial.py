"""The tutorial's files and commands, on the installed wheel and outside the checkout."""

import re

import pytest

from tests.helpers.installation import get_command_output, get_isolated_variables, install_package
from tests.helpers.paths import REPOSITORY_ROOT


@pytest.mark.slow
def test_tutorial_leads_from_a_custom_method_to_a_latex_table(tmp_path):
    variables = get_isolated_variables(install_package("wheel", tmp_path))
    (project := tmp_path / "project").mkdir()
    page = (REPOSITORY_ROOT / "docs/tutorial.md").read_text()
    for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "bash":
            get_command_output("bash", "-e", "-c", code, cwd=project, env=variables)
        else:  # its first line is a comment with the file's name
            (project / code.splitlines()[0].removeprefix("# ")).write_text(code)

    [scores_table] = project.glob("report/tables/*-scores.tex")
    assert re.search(r"SPR.* & .*Ours", scores_table.read_text())
    assert "cartpole-swingup" in scores_table.read_text()
    [hyperparameter_table] = project.glob("report/tables/*-hyperparameters.tex")
    assert "mine.PatchEncoder" in hyperparameter_table.read_text()
    assert "model.encoder & null" not in hyperparameter_table.read_text()
