"""``python -m scripts.release STEP``. The nox sessions of the same names call these."""

import argparse
import json
import os
import sys
from datetime import datetime, timezone

from . import conda, installed, plan, publish, wheels
from .common import DIST, ROOT, ReleaseError, run, tool


def _target(name: str) -> str:
    if name not in wheels.TARGETS:
        raise argparse.ArgumentTypeError(f"{name!r} is none of {', '.join(wheels.TARGETS)}")
    return name


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m scripts.release", description=__doc__)
    step = parser.add_subparsers(dest="step", required=True).add_parser
    targets = ", ".join(wheels.TARGETS)

    add = step("wheel", help="build the sdist, wheels and indexes into dist/").add_argument
    add("targets", nargs="*", type=_target, help=f"of {targets} (default: all)")
    add("--nightly", action="store_true", help="give the packages today's nightly version")
    step("conda", help="package the wheels in dist/ as a conda channel")

    about = "install a package in a clean environment and test it"
    add = step("installed", help=about, epilog="Arguments after -- go to pytest.").add_argument
    add("target", nargs="?", type=_target, default="cpu", help=f"one of {targets} (default: cpu)")
    add("--source", default=str(DIST), help="a folder or URL that is laid out as dist/")
    add("--conda", dest="is_conda", action="store_true", help="install the conda package")
    add("--python", metavar="X.Y", help="the version of Python (default: this one)")
    add("--with", dest="packages", action="append", default=[], help="install this package too")
    add("--quick", dest="is_quick", action="store_true", help="run only a few test files")
    add("--example", dest="runs_example", action="store_true", help="train on MovieLens too")
    add("--interpreter", dest="runs_interpreter", action="store_true", help="test Triton's too")

    step("packaging", help="install from the folder and from Git, and use each")
    add = step("clang", help="build with Clang, and test the kernels").add_argument
    add("--quick", dest="is_quick", action="store_true", help="compile without optimization")
    step("workflows", help="lint the workflows and the shell scripts")
    step("plan", help="print a workflow's settings, for GITHUB_OUTPUT")
    step("publish", help="upload dist/ as a release of RELEASE_REPOSITORY")
    step("site", help="put the manual and the published packages in build/site")
    return parser


def _lint_workflows() -> None:
    shellcheck, workflows = tool("shellcheck"), sorted(ROOT.glob(".github/workflows/*.yml"))
    run(tool("actionlint"), f"-shellcheck={shellcheck}", *workflows)
    files = [path for path in sorted(ROOT.glob("scripts/*")) if path.is_file()]
    run(shellcheck, *(path for path in files if path.read_text().split("\n")[0].endswith("sh")))


def main(arguments: list[str]) -> None:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    options = vars(_parser().parse_args(arguments[:end]))
    step, for_pytest = options.pop("step"), arguments[end + 1 :]
    if for_pytest and step != "installed":
        raise ReleaseError(f"{step} takes nothing after --")
    today = datetime.now(timezone.utc).date()
    match step:
        case "wheel":
            if options["nightly"]:
                os.environ["FBGEMM_VERSION"] = plan.version_of("nightly", today)
            wheels.build_wheels(options["targets"] or list(wheels.TARGETS))
        case "conda":
            conda.build_packages()
        case "installed":
            installed.check_package(installed.Check(**options, pytest_arguments=for_pytest))
        case "packaging":
            installed.check_source_installs()
        case "clang":
            installed.check_clang_build(options["is_quick"])
        case "workflows":
            _lint_workflows()
        case "plan":
            print(f"plan={json.dumps(plan.make_plan(os.environ, today))}")
        case "publish":
            publish.publish(DIST)
        case "site":
            publish.build_site()


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except (ReleaseError, FileNotFoundError) as error:
        sys.exit(f"error: {error}")
