"""Break each central rule in turn, and show that a test notices: `python tests/mutations.py [RULE ...]`.

All of it happens in a temporary copy of the tree. Exits with 1 if a patch no longer applies, if a test fails on the
unbroken code, or if a test passes on the broken code.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import attrs

ROOT = Path(__file__).resolve().parents[1]
INVARIANCE = "libs/engine/tests/test_invariance.py::"
NEXT_TURNS = INVARIANCE + "test_a_repeat_a_sibling_and_next_turns_each_lose_at_most_a_grid_step"
ORACLE = "libs/engine/tests/test_models.py::test_is_as_close_to_fp32_as_the_oracle_in_bfloat16"
SCHEDULER = "libs/engine/src/samebits_engine/_scheduler/"
IMAGES_APART = "libs/engine/tests/test_image_scheduling.py::test_one_image_is_never_taken_for_another"
SIMULATION = "libs/engine/tests/test_scheduling.py::test_simulated_traffic_balances_every_ledger_and_matches_cold_runs"


@attrs.frozen
class Mutation:
    file: str
    whole: str
    broken: str
    test: str

    def apply(self, source):
        if (count := source.count(self.whole)) != 1:
            raise ValueError(f"the patch does not apply: {self.file} has {self.whole!r} {count} times, not once")
        return source.replace(self.whole, self.broken)


MUTATIONS = {
    "partials-merged-in-reverse": Mutation(
        "libs/engine/src/samebits_engine/_runner/context_plan.py",
        "[row_part[row]] + nth]",
        "[row_part[row]] + listed[row] - 1 - nth]",
        "libs/engine/tests/test_context_parallel.py::test_no_bit_depends_on_where_pages_lie[0.02]",
    ),
    "drafts-on-the-accepted-open-pool": Mutation(
        "libs/engine/src/samebits_engine/_layers/sparse_attention.py",
        "self._open_pools[:, -1:]",
        "self._open_pools",
        "libs/engine/tests/test_sparse_cache.py::test_drafts_and_a_store_change_no_answer_draft_or_stored_byte",
    ),
    "snapshot-in-bf16": Mutation(
        "libs/engine/src/samebits_engine/_runner/state_pool.py",
        "else self.pool[self._first_snapshot + snapshot]",
        "else self.pool[self._first_snapshot + snapshot].bfloat16().float()",
        NEXT_TURNS + "[qwen3_5_text-96]",
    ),
    "recent-tokens-not-rolled-back": Mutation(
        "libs/engine/src/samebits_engine/_runner/ngram_feeder.py",
        "[*self._states.intermediate_states(chunk), ",
        "[*(() if chunk.verify else self._states.intermediate_states(chunk)), ",
        "libs/engine/tests/test_qwen4.py::test_stages_and_ranks_draft_store_and_resume_as_one_rank_does",
    ),
    "pool-rotated-as-its-last-token": Mutation(
        "libs/row_kernels/src/samebits_row_kernels/_cpu/pooled_keys.py",
        "if index % pool == 0:",
        "if True:",
        ORACLE + "[qwen4_exp_text]",
    ),
    "ngrams-reach-past-an-end-token": Mutation(
        "libs/engine/src/samebits_engine/_layers/ngram_hash.py",
        "(ngrams == self.end_token) | (ngrams < 0)",
        "ngrams < 0",
        ORACLE + "[qwen4_exp_text]",
    ),
    "no-negative-eigenvalues": Mutation(
        "libs/engine/src/samebits_engine/_models/olmo_hybrid.py",
        'hf.flag("linear_allow_neg_eigval", True)',
        "False",
        ORACLE + "[olmo_hybrid]",
    ),
    "anchor-past-the-fork": Mutation(
        "libs/chunking/src/samebits_chunking/_anchors.py",
        "(fork, Anchor.FORK),",
        "(fork and fork + grid.step, Anchor.FORK),",
        NEXT_TURNS + "[qwen3_5_text-97]",
    ),
    "conv-state-left-out": Mutation(
        "libs/gdn_kernels/src/samebits_gdn_kernels/_cpu/conv_state.py",
        "(snapshots[r], r + 1 - reach) if r < end",
        "(-1, r + 1 - reach) if r < end",
        INVARIANCE + "test_the_choices_of_a_seeded_request[qwen3_5_text]",
    ),
    "validator-skipped": Mutation(
        "libs/radix/src/samebits_radix/_tree.py",
        "(node for node in deepest.path() if self._refusal(node) is None)",
        "deepest.path()",
        "libs/radix/tests/test_tree.py::test_a_refusal_does_not_stop_the_walk",
    ),
    "checksum-skipped": Mutation(
        "libs/hicache/src/samebits_hicache/_format.py",
        "if data[_FIELDS.size : HEADER_BYTES] != _checksum(data):",
        "if False:",
        "libs/hicache/tests/test_format.py::test_every_flipped_bit_is_found",
    ),
    "overtakers-never-yield": Mutation(
        SCHEDULER + "room.py",
        "if not chosen and overdue and",
        "if False and",
        SIMULATION,
    ),
    "no-overtaking": Mutation(
        SCHEDULER + "admission.py", "_LOOKAHEAD_BY_SIZE = 32, 4", "_LOOKAHEAD_BY_SIZE = 1, 0", SIMULATION
    ),
    "slots-not-shared": Mutation(
        SCHEDULER + "queue.py", "least = own.priority, own.running + 1", "least = own.priority, 99", SIMULATION
    ),
    "scores-with-too-few-alternatives": Mutation(
        "libs/engine/src/samebits_engine/_cache/scores.py", "if kept < alternatives:", "if False:", SIMULATION
    ),
    "cache-ignores-the-adapter": Mutation(
        SCHEDULER + "sequence.py",
        "Namespace(info.state_format_with(self.adapter),",
        "Namespace(info.state_format,",
        "libs/engine/tests/test_adapter_slots.py::"
        "test_each_request_gets_its_own_adapter_and_shares_no_prefix_with_another[1]",
    ),
    "adapter-left-on-a-row": Mutation(
        "libs/engine/src/samebits_engine/_runner/graph_runner.py",
        "snapshots[:] = adapters[:] = -1",
        "snapshots[:] = -1",
        "libs/engine/tests/test_lora.py::test_mixed_batches_cuts_slots_and_cache_hits_change_no_bit[options0]",
    ),
    "trainer-adds-the-residual-last": Mutation(
        "libs/training/src/samebits_training/_layers.py",
        "self.o_proj(mixed.flatten(1), backend, onto=residual)",
        "self.o_proj(mixed.flatten(1), backend) + residual",
        "libs/training/tests/test_policy.py::"
        "test_a_trained_policy_has_the_bits_of_an_engine_on_its_checkpoint[biases-and-yarn]",
    ),
    "gradient-ignores-the-temperature": Mutation(
        "libs/training/src/samebits_training/_matmul.py",
        "gradient[used, None] * ctx.scale",
        "gradient[used, None]",
        "libs/training/tests/test_gradients.py::test_every_gradient_is_as_close_as_in_bfloat16[llama]",
    ),
    "all-images-have-one-id": Mutation(
        SCHEDULER + "prompt_images.py", "[ids.of(each.key)]", '[ids.of("")]', IMAGES_APART + "[31-device]"
    ),
    "stored-keys-ignore-the-pixels": Mutation(
        "libs/engine/src/samebits_engine/_cache/write_through.py",
        "extra_keys=image_keys",
        "extra_keys={}",
        IMAGES_APART + "[31-storage]",
    ),
    "text-after-an-image-keeps-its-index": Mutation(
        "libs/engine/src/samebits_engine/_runner/image_tables.py",
        "positions[:, rows] += chunk.rope_delta",
        "pass",
        "libs/engine/tests/test_images.py::test_is_as_close_to_fp32_as_the_oracle_in_bfloat16[qwen3_5]",
    ),
    "cached-pages-count-as-load": Mutation(
        "apps/server/src/samebits_server/_observability/vllm_engine.py",
        "(stats.pages_used - stats.pages_evictable)",
        "stats.pages_used",
        "apps/server/tests/test_vllm_metrics.py::test_usage_counts_neither_what_is_only_cached_nor_a_full_batch",
    ),
    "arrivals-during-a-step-are-not-waiting": Mutation(
        "apps/server/src/samebits_server/_observability/load.py",
        " + stats.arriving",
        "",
        "apps/server/tests/test_vllm_metrics.py::test_a_request_waits_from_its_first_byte_and_during_a_long_step",
    ),
    "system-message-hoisted": Mutation(
        "libs/chat_templates/src/samebits_chat_templates/_render/layout.py",
        "    if hoist:",
        "    if True:",
        "libs/chat_templates/tests/test_prefixes.py::"
        "test_no_step_of_an_agent_loop_loses_a_token_before_its_fork[qwen3_5_think]",
    ),
}


def copy_tree(copy):
    for folder in ("apps", "libs", "tests"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", copy)


def failures(copy, tests):
    """The message of each test that fails. Anything but a pass or a failed assertion stops the script."""
    sources = os.pathsep.join(map(str, copy.glob("*/*/src")))
    environment = os.environ | {"PYTHONPATH": sources, "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "--junit-xml=report.xml", *tests]
    run = subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)
    if run.returncode in (0, 1):
        report = ElementTree.parse(copy / "report.xml")
        messages = [failure.get("message") for failure in report.iter("failure")]
        all_ran = len(report.findall(".//testcase")) == len(tests) and report.find(".//skipped") is None
        asserted = all(message.startswith(("assert", "AssertionError")) for message in messages)
        if all_ran and asserted and report.find(".//error") is None:
            return messages
    sys.exit(f"{run.stdout}{run.stderr}\nThe tests did not run as far as their assertions.")


def is_caught(copy, mutation):
    file = copy / mutation.file
    source = file.read_text()
    file.write_text(mutation.apply(source))
    caught = bool(failures(copy, [mutation.test]))
    file.write_text(source)
    return caught


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rules", nargs="*", metavar="RULE", help=f"any of {', '.join(MUTATIONS)} (default: all)")
    rules = parser.parse_args().rules or list(MUTATIONS)
    if unknown := set(rules) - set(MUTATIONS):
        parser.error(f"no such rule: {', '.join(unknown)}")
    with tempfile.TemporaryDirectory(prefix="samebits-mutations-") as folder:
        copy_tree(copy := Path(folder))
        if messages := failures(copy, {MUTATIONS[rule].test for rule in rules}):
            sys.exit("\n".join(["A test fails on the unbroken code:", *messages]))
        print("Unbroken, the tests pass.", flush=True)
        missed = False
        for rule in rules:
            caught = is_caught(copy, MUTATIONS[rule])
            missed |= not caught
            print(f"{rule}: {'caught' if caught else 'MISSED'} by {MUTATIONS[rule].test}", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
