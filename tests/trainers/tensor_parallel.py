"""Run by torchrun on four ranks: a sharded Llama trains and scores as it does in one process."""

import sys

import accelerate
import torch
from transformers import LlamaForCausalLM, TrainingArguments
from transformers.distributed import DistributedConfig

import raydata
from raydata.integrations.huggingface import Trainer

# Accelerate allows parallelism on GPUs only, though torch's runs over gloo as well.
accelerate.Accelerator.multi_device = True

# 7 samples in steps of 6 leave the second data-parallel rank none. 6 does not split over 4 ranks.
TOKENS = torch.randint(16, (7, 4), generator=torch.Generator().manual_seed(0))
DATA = raydata.from_dataset([{"input_ids": row, "labels": row} for row in TOKENS])


def loader(**options):
    return raydata.Loader(DATA, 6, drop_last=False, num_actors=0, **options)


def trained_alone(folder):
    model = LlamaForCausalLM.from_pretrained(folder)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    batches = loader(world_size=1)
    for batch in [*batches, *batches]:
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return model


def main(folder):
    expected = trained_alone(folder)(input_ids=TOKENS, labels=TOKENS)
    layout = DistributedConfig(tp_size=2, fsdp_size=2)
    model = LlamaForCausalLM.from_pretrained(folder, distributed_config=layout)
    plain_sgd = {"optim": "sgd", "lr_scheduler_type": "constant", "max_grad_norm": 0}
    args = TrainingArguments(
        folder, use_cpu=True, learning_rate=0.5, num_train_epochs=2, save_strategy="no", **plain_sgd
    )
    trainer = Trainer(model, args, train_dataset=loader())
    trainer.train()
    scored = trainer.predict(loader(shuffle=False))
    torch.testing.assert_close(torch.from_numpy(scored.predictions), expected.logits)
    torch.testing.assert_close(torch.tensor(scored.metrics["test_loss"]), expected.loss)
    assert scored.label_ids.tolist() == TOKENS.tolist()

    beside_accelerate = loader()
    rank = torch.distributed.get_rank()
    assert (beside_accelerate.rank, beside_accelerate.world_size) == (rank // 2, 2)

    model = LlamaForCausalLM.from_pretrained(
        folder, distributed_config=DistributedConfig(pp_size=4)
    )
    trainer = Trainer(model, TrainingArguments(folder, use_cpu=True, save_strategy="no"))
    batches = trainer.get_test_dataloader(loader(shuffle=False))
    assert torch.equal(torch.cat([batch["input_ids"] for batch in batches]), TOKENS)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
