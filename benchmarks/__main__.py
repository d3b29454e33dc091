"""Time fanflow beside its peers and judge it against its goals. Exits with 1 if a "must" is missed."""

import argparse
import os
import platform
import sys

import pytest

from benchmarks.measure import Seconds, warm_up
from benchmarks.systems import SYSTEMS, start_system
from benchmarks.workloads import WORKLOADS, Goal, Results, Workload
from tests.support.process import is_setting
from tests.support.servers import BROKERS, DATABASES, PrivateRedis


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="workload", help=f"from: {', '.join(WORKLOADS)}")
    parser.add_argument("--systems", nargs="+", choices=SYSTEMS, help="default: fanflow and its peers")
    parser.add_argument("--repeat", type=int, default=3, metavar="N", help="timings per median (default: 3)")
    parser.add_argument("--database", choices=DATABASES, default="postgresql", help="fanflow's database")
    parser.add_argument(
        "--broker", choices=BROKERS, default="redis", help="fanflow's broker; peers use Redis"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]!r}; choose from {', '.join(WORKLOADS)}")
    if arguments.repeat < 1:
        parser.error("--repeat must be at least 1")
    return arguments


def time_system(system: str, workload: Workload, repeat: int, **servers: str) -> Seconds:
    with PrivateRedis() as redis, start_system(system, redis.url, workload.processes, **servers) as submit:
        warm_up(submit, workload.processes)
        return workload.measure(submit, repeat)


def show_times(system: str, workload: Workload, times: Seconds) -> None:
    for name, seconds in times.items():
        label = system if name == "time" else f"{system}: {name}"
        rate = f"{workload.rate[0] / seconds:>10,.0f} {workload.rate[1]}/s" if workload.rate else ""
        print(f"  {label:<26}{seconds * 1000:>10,.1f} ms{rate}", flush=True)


def judge(goal: Goal, results: Results) -> bool:
    """Print the verdicts, and return False if the "must" was measured and missed."""
    try:
        figure = goal.figure(results)
    except KeyError:
        print(f"  {goal.label:<26}{'not measured':>13}")
        return True
    sign = ">=" if goal.higher_is_better else "<="
    verdicts = [
        f"{column} {sign} {bound:g}: {'met' if goal.meets(figure, bound) else 'MISSED'}"
        for column, bound in (("must", goal.must), ("aim", goal.aim))
        if bound is not None
    ]
    print(f"  {goal.label:<26}{figure:>10.2f}     {', '.join(verdicts)}", flush=True)
    return goal.must is None or goal.meets(figure, goal.must)


def main() -> int:
    arguments = parse_arguments()
    for variable in filter(is_setting, list(os.environ)):
        del os.environ[variable]
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}")
    servers = {"database": arguments.database, "broker": arguments.broker}
    print(f"fanflow on {arguments.database} and {arguments.broker}")
    verdicts = []
    for name in arguments.workloads or WORKLOADS:
        workload = WORKLOADS[name]
        print(f"\n{name}: {workload.shape} ({workload.processes} processes)", flush=True)
        results: Results = {}
        for system in ("fanflow", *workload.peers):
            if system in (arguments.systems or SYSTEMS):
                its_servers = servers if system == "fanflow" else {}
                results[system] = time_system(system, workload, arguments.repeat, **its_servers)
                show_times(system, workload, results[system])
        # The goals are set for the default servers.
        if servers == {"database": "postgresql", "broker": "redis"}:
            verdicts += [judge(goal, results) for goal in workload.goals]
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (pytest.skip.Exception, pytest.fail.Exception) as missing_server:
        sys.exit(str(missing_server))
