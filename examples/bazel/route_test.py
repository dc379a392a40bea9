import importlib
import os
import pathlib
import unittest

import jax
import route  # type: ignore[import-not-found]


class RouteTest(unittest.TestCase):
    def test_each_expert_receives_its_tokens_in_order(self) -> None:
        size = jax.device_count()
        expected = [list(range(expert, 5 * size, size)) for expert in range(size)]
        self.assertEqual(route.deal(5), expected)

    def test_bazel_built_what_is_imported(self) -> None:
        for name in "jax_ep", "_jax_ep_native":
            try:
                path = pathlib.Path(str(importlib.import_module(name).__file__))
            except ModuleNotFoundError as error:
                self.assertIn("JAX_EP_CUDA=off", str(error))
            else:
                self.assertTrue(path.is_relative_to(os.environ["TEST_SRCDIR"]), path)


if __name__ == "__main__":
    route.start()
    unittest.main()
