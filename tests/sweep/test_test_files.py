"""Where a file lies decides whether it is a test's helper. What its folder is called does not."""

import sys

import pytest

from tests.sweep.conftest import APP

# With a refusal the reply is None. That is a bug in the application, and no bug in a helper.
LOUD = "def loud(text): return text.upper()"


@pytest.fixture(autouse=True)
def forget_namespace_packages():
    """They have no file, by which `project` would know them."""
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("shop", "qa")]:
        del sys.modules[name]


def is_blamed(project, *options, app, loud, test, before="", conftest=None):
    """Sweeps a test that passes the application's reply to `loud`. Each is given by its path."""
    imports = (f"import {path.replace('/', '.')}" for path in (app, loud))
    call = f"{loud}.loud({app}.ask())".replace("/", ".")
    module = "\n".join(["import pytest", before, *imports, f"def test_it(): {call}"])
    project.makepyfile(**{app: APP, loud: LOUD, test: module})
    if conftest:
        project.makepyfile(**{f"{conftest}/conftest": ""})
    project.syspathinsert()
    result = project.runpytest("--llmfault-sweep=refusal", "--import-mode=importlib", *options)
    result.stdout.fnmatch_lines(["1 test swept in *"])
    return "in loud: unexpected-error" in result.stdout.str()


@pytest.mark.parametrize("name", ["test", "tests", "exams"])
def test_a_part_of_the_application_may_have_any_name(project, name):
    assert is_blamed(project, app="shop/llm", loud=f"shop/{name}/marks", test="qa/test_it")


@pytest.mark.parametrize("options", [[], ["--assert=plain"]])
@pytest.mark.parametrize("folder", ["qa", "shop/tests"])
def test_a_helper_lies_beside_the_test(project, folder, options):
    paths = {"loud": f"{folder}/helpers", "test": f"{folder}/test_it"}
    assert not is_blamed(project, *options, app="shop/llm", **paths)


def test_a_helper_lies_beneath_a_conftest(project):
    paths = {"loud": "qa/support/helpers", "test": "qa/unit/test_it", "conftest": "qa"}
    assert not is_blamed(project, app="shop/llm", **paths)


def test_a_module_that_pytest_rewrites_is_a_helper_anywhere(project):
    before = "pytest.register_assert_rewrite('helpers')"
    assert not is_blamed(project, app="app", loud="helpers", test="test_it", before=before)


@pytest.mark.parametrize(
    "paths",
    [
        {"app": "shop/llm", "loud": "marks", "test": "test_it"},
        {"app": "shop/llm", "loud": "shop/marks", "test": "shop/test_it"},
        {"app": "shop/ai/llm", "loud": "shop/marks", "test": "shop/qa/test_it", "conftest": "shop"},
    ],
    ids=["the project's folder", "a package", "a package with a conftest"],
)
def test_tests_may_lie_among_the_applications_files(project, paths):
    assert is_blamed(project, **paths)
