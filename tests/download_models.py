"""Downloads the models that the tests use: `python tests/download_models.py FOLDER`."""

import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

TOKENIZER = ["config.json", "tokenizer.json", "tokenizer_config.json"]
ENCODER = [
    "model.safetensors",
    "modules.json",
    "sentence_bert_config.json",
    "1_Pooling/config.json",
]
MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": [*TOKENIZER, *ENCODER],
    "openai-community/gpt2": TOKENIZER,
    "timm/resnet18.a1_in1k": ["config.json", "model.safetensors"],
}

if __name__ == "__main__":
    for model, files in MODELS.items():
        for file in files:
            hf_hub_download(model, file, local_dir=Path(sys.argv[1], model.partition("/")[2]))
