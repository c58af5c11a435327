"""Lifetimes, threads, fork and memory under load, each in an interpreter of its own."""

import os
import sys

import pytest

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads procfs")
forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
unsanitized = pytest.mark.skipif(
    "ASAN_OPTIONS" in os.environ, reason="the sanitizer has its own use of memory and locks"
)


@pytest.mark.parametrize(
    "name",
    [
        "any_order_of_destruction",
        "session_outlives_options_and_model_bytes",
        "session_in_a_reference_cycle_at_exit",
        pytest.param("forked_child_runs_and_exits", marks=forks),
        pytest.param("fork_pool_uses_parent_session", marks=forks),
        "files_overwritten_cut_and_deleted",
        "eight_threads_on_one_session_and_on_eight",
        pytest.param("ctrl_c_in_a_child_forked_by_a_thread", marks=forks),
        pytest.param("idle_workers_sleep", marks=on_linux),
        "exit_while_daemons_load_run_and_loop",
        pytest.param("fork_while_threads_run", marks=[forks, unsanitized]),
        pytest.param("fork_while_a_thread_loads", marks=[forks, unsanitized]),
        pytest.param("small_stack", marks=unsanitized),
    ],
)
def test_process_survives(scenario, name):
    scenario(name)


@on_linux
@unsanitized
@pytest.mark.parametrize(
    "name",
    [
        "failed_allocations",
        "memory_over_many_calls",
        "memory_over_many_sessions",
        "memory_with_changing_shapes",
        "memory_of_discarded_weights",
        "memory_after_a_very_large_call",
    ],
)
def test_memory(scenario, name):
    scenario(name)
