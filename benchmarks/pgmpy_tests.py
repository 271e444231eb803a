"""Runs pgmpy's own tests of `VariableElimination` and `BeliefPropagation` on `ExactInference`."""

import importlib.resources
import runpy
import unittest
import warnings
from unittest import mock

from semx.inference import ExactInference

TEST_MODULE = "tests/test_inference/test_ExactInference.py"
# These test another engine, or continuous models.
EXCLUDED_CLASS_WORDS = ("MessagePassing", "Gaussian", "Torch")
# It downloads a network.
EXCLUDED_TEST = "test_query_raises_for_empty_variables"


def main() -> None:
    warnings.simplefilter("ignore", FutureWarning)
    engines = {"VariableElimination": ExactInference, "BeliefPropagation": ExactInference}
    with mock.patch.multiple("pgmpy.inference", **engines):
        namespace = runpy.run_path(str(importlib.resources.files("pgmpy") / TEST_MODULE))
    suite = unittest.TestSuite(
        test_class(name)
        for class_name, test_class in namespace.items()
        if class_name.startswith("Test")
        and not any(word in class_name for word in EXCLUDED_CLASS_WORDS)
        for name in unittest.defaultTestLoader.getTestCaseNames(test_class)
        if name != EXCLUDED_TEST
    )
    result = suite.run(unittest.TestResult())
    failures = result.failures + result.errors
    for test, traceback in failures:
        print(f"failed: {test.id().split('.', 1)[1]}: {traceback.splitlines()[-1][:90]}")
    print(f"{result.testsRun - len(failures) - len(result.skipped)} of {result.testsRun} passed")


if __name__ == "__main__":
    main()
