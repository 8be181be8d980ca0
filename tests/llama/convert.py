"""Runs llama.cpp's converter on models without tokenizers: convert.py SOURCE_TREE OPTIONS FOLDER...

Each folder gets a model.gguf. One process converts them all, because its imports take seconds.
"""

import runpy
import sys

tree, options, *folders = sys.argv[1:]
sys.path[:0] = [tree, f"{tree}/gguf-py"]

import conversion  # noqa: E402

for name in ("LlamaForCausalLM", "Qwen3MoeForCausalLM", "GraniteMoeForCausalLM"):
    kind = conversion.get_model_class(name)
    kind.set_vocab = lambda self: (
        self._set_vocab_none(),
        self.gguf_writer.add_vocab_size(self.hparams["vocab_size"]),
    )
for folder in folders:
    sys.argv[1:] = [folder, "--outfile", f"{folder}/model.gguf", *options.split()]
    runpy.run_path(f"{tree}/convert_hf_to_gguf.py", run_name="__main__")
