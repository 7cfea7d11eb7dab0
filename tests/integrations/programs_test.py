"""Runs the examples ggml_op and distributed as a user does, from EXAMPLES_BIN or build/bin."""

import json
import os
import subprocess
import unittest
from pathlib import Path
from typing import Any

BIN = Path(os.environ.get("EXAMPLES_BIN", Path(__file__).resolve().parents[2] / "build" / "bin"))
EXACT_BOUND = 1e-5
FAST_BOUND = 2e-3
# ggml's flash attention accumulates f16 values in f16, and quantises queries for a q8_0 cache.
FLASH_BOUNDS = {"f32": EXACT_BOUND, "f16": 4e-3, "q8_0": 2e-2}
SPLITS = ("heads", "contiguous", "interleaved")
HANG_SECONDS = 120

# Open MPI, kept to this machine: no launch through ssh, and messages through shared memory only.
ONE_MACHINE = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_plm": "isolated",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",  # Containers often forbid the others.
    "HWLOC_COMPONENTS": "-gl",  # hwloc's gl component would look for X servers.
}


def run(program: str, arguments: str, ranks: int = 0) -> subprocess.CompletedProcess[str]:
    launcher = ["mpirun", "--oversubscribe", "-n", str(ranks)] if ranks else []
    return subprocess.run(
        [*launcher, str(BIN / program), *arguments.split()],
        env=os.environ | ONE_MACHINE,
        capture_output=True,
        text=True,
        timeout=HANG_SECONDS,
        check=False,
    )


class ProgramTest(unittest.TestCase):
    def report(self, program: str, arguments: str, ranks: int = 0) -> Any:
        result = run(program, f"--json {arguments}", ranks)
        self.assertEqual(result.returncode, 0, result.stderr)
        return json.loads(result.stdout)

    def check_fails(self, program: str, arguments: str, exit_code: int, cause: str) -> None:
        result = run(program, arguments)
        self.assertEqual(result.returncode, exit_code)
        self.assertEqual(result.stderr.count("\n"), 1)
        self.assertIn(cause, result.stderr)


class GgmlOp(ProgramTest):
    def test_agrees_with_both_of_ggmls_attentions(self) -> None:
        for cache, flash_bound in FLASH_BOUNDS.items():
            for threads in (1, 3):
                with self.subTest(cache=cache, threads=threads):
                    report = self.report("ggml_op", f"--cache {cache} --threads {threads}")
                    self.assertEqual(report["workers"], threads)
                    self.assertEqual(report["steps"], 3 + 4)  # Prefill and decode steps.
                    # Two implementations agree in every bit only if both outputs are zero.
                    self.assertGreater(report["rel_error_against_f32"], 0)
                    self.assertLessEqual(report["rel_error_against_f32"], EXACT_BOUND)
                    self.assertLessEqual(report["rel_error_against_flash"], flash_bound)

    def test_96_heads_at_fast_precision(self) -> None:
        for cache in ("f16", "q8_0"):
            report = self.report("ggml_op", f"--cache {cache} --heads 96 --precision fast")
            self.assertLessEqual(report["rel_error_against_f32"], FAST_BOUND)

    def test_usage(self) -> None:
        self.assertIn("--cache", run("ggml_op", "--help").stdout)
        self.check_fails("ggml_op", "--threads 0", 2, "--threads")
        self.check_fails("ggml_op", "--cache q4_0", 1, "q4_0, expected")
        self.check_fails("ggml_op", "--cache q9", 1, "no type 'q9'")
        too_large = "--heads 1024 --chunk 4096 --prompts 65536,65536,65536,65536"
        self.check_fails("ggml_op", too_large, 1, "of memory (logits")


class Distributed(ProgramTest):
    def matches_one_process(self, ranks: int, arguments: str) -> Any:
        report = self.report("distributed", arguments, ranks)
        self.assertEqual(len(report["heads"]), ranks)
        self.assertLessEqual(report["rel_error"], EXACT_BOUND)
        if ranks > 1:
            # Another summation order agrees in every bit only if the outputs are zero.
            self.assertGreater(report["rel_error"], 0)
        return report

    def test_one_to_four_ranks_with_uneven_shards(self) -> None:
        heads = {1: [7], 2: [4, 3], 3: [3, 2, 2], 4: [2, 2, 2, 1]}
        tokens = 150 + 1 + 37 + 3 * 4
        for ranks, expected_heads in heads.items():
            for split in SPLITS:
                with self.subTest(ranks=ranks, split=split):
                    report = self.matches_one_process(ranks, f"--split {split} --heads 7")
                    self.assertEqual(report["heads"], expected_heads)
                    copies = ranks if split == "heads" else 1
                    self.assertEqual(sum(report["cached_tokens"]), copies * tokens)

    def test_a_rank_without_heads(self) -> None:
        for split in SPLITS:
            report = self.matches_one_process(4, f"--split {split} --heads 3")
            self.assertEqual(report["heads"], [1, 1, 1, 0])

    def test_ranks_without_tokens(self) -> None:
        report = self.matches_one_process(4, "--split contiguous --prompts 2 --new 3")
        self.assertEqual(report["cached_tokens"], [1, 1, 0, 3])
        report = self.matches_one_process(4, "--split interleaved --prompts 20,3 --new 1")
        self.assertEqual(report["cached_tokens"], [16 + 4, 5, 0, 0])

    def test_a_long_chunk_on_two_threads_and_an_8_bit_cache(self) -> None:
        # Long enough for the expanded form, on the shards as in one process.
        options = "--heads 4 --prompts 400 --chunk 400 --threads 2 --cache fp8_block"
        self.matches_one_process(3, f"--split interleaved --block 1 {options}")

    def test_96_heads_over_4_ranks(self) -> None:
        sizes = "--heads 96 --hidden 7168 --prompts 21,2 --chunk 16 --new 2 --block 4"
        for split in SPLITS:
            report = self.matches_one_process(4, f"--split {split} {sizes}")
            self.assertEqual(report["heads"], [24] * 4)
            self.assertEqual(report["all_reduce_bytes_per_token"], [7168 * 4] * 4)
            states = 0 if split == "heads" else 72 * (128 + 1) * 4
            self.assertEqual(report["all_to_all_bytes_per_token"], [states] * 4)

    def test_usage(self) -> None:
        self.assertIn("--split", run("distributed", "--help").stdout)
        self.check_fails("distributed", "--split rows", 2, "--split")
        prompts = ",".join(["4096"] * 9)
        too_large = f"--hidden 65536 --chunk 4096 --prompts {prompts}"
        self.check_fails("distributed", too_large, 1, "MPI message")


if __name__ == "__main__":
    unittest.main()
