import pytest
import torch
from support.files import flip
from torch import nn

import shardckpt


def trained(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    for _ in range(seed):
        model(torch.randn(3, 4))
    return model.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("output", ["mean", "mean.pt"])
def test_the_mean_of_runs_and_files_is_summed_wide(tmp_path, dtype, output):
    models, sources = [trained(seed, dtype) for seed in (1, 2, 3)], [tmp_path / name for name in ("a", "b.pt", "c")]
    shardckpt.save({"net": models[0], "optimizer": torch.optim.AdamW(models[0].parameters())}, sources[0])
    torch.save(models[1].state_dict(), sources[1])
    shardckpt.save(models[2], sources[2], step=3)
    result = shardckpt.average(sources, tmp_path / output)
    assert result.step == 3 and "optimizer" in result.left_out
    mean = (torch.load if output.endswith(".pt") else shardckpt.read)(result.path)["model"]
    assert mean.pop("1.num_batches_tracked") == 3 and mean["0.weight"].data_ptr() == mean["2.weight"].data_ptr()
    assert mean.keys() == models[0].state_dict().keys() - {"1.num_batches_tracked"}
    for name, value in mean.items():
        total = sum(model.state_dict()[name].to(torch.promote_types(dtype, torch.float32)) for model in models)
        assert value.dtype == dtype and torch.equal(value, (total / 3).to(dtype))


def test_dtype_rounds_only_once(tmp_path):
    for name, value in (("a.pt", 256), ("b.pt", 258)):
        torch.save({"w": torch.tensor([value], dtype=torch.bfloat16)}, tmp_path / name)
    shardckpt.average([tmp_path / "a.pt", tmp_path / "b.pt"], tmp_path / "out", dtype="fp32")
    assert shardckpt.read(tmp_path / "out")["model"]["w"].item() == 257


def test_hugging_face_folders_average_into_one_that_from_pretrained_opens(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=16, n_positions=8)
    a, b = (transformers.GPT2LMHeadModel(config) for _ in range(2))
    a.save_pretrained(tmp_path / "a")
    b.save_pretrained(tmp_path / "b")
    shardckpt.average([tmp_path / "a", tmp_path / "b"], tmp_path / "mean", to="hf")
    for name, value in transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "mean").state_dict().items():
        assert torch.equal(value, (a.state_dict()[name] + b.state_dict()[name]) / 2)


def test_adapters_average_only_on_one_base(tmp_path):
    def save(name, base, bias):
        model = nn.Linear(1, 1)
        model.weight.requires_grad_(False).fill_(base)
        model.bias.data.fill_(bias)
        shardckpt.save(model, tmp_path / name, trainable_only=True)
        return model

    model, *_ = save("a", 1, 1), save("b", 1, 3), save("c", 2, 3)
    shardckpt.load(model, shardckpt.average([tmp_path / "a", tmp_path / "b"], tmp_path / "mean").path)
    assert model.bias.item() == 2
    with pytest.raises(shardckpt.MismatchError, match="different base"):
        shardckpt.average([tmp_path / "a", tmp_path / "c"], tmp_path / "other")


@pytest.mark.parametrize(
    "other, cause",
    [
        ({"v": torch.ones(2, dtype=torch.int8)}, "only one has v, w"),
        ({"w": torch.ones(3, dtype=torch.int8)}, "shapes differ in w"),
        ({"w": torch.zeros(2, dtype=torch.int8)}, "as int8 it has no mean"),
    ],
)
def test_what_has_no_mean_is_refused(tmp_path, other, cause):
    torch.save({"w": torch.ones(2, dtype=torch.int8)}, tmp_path / "a.pt")
    torch.save(other, tmp_path / "b.pt")
    with pytest.raises(shardckpt.ShardckptError, match=cause):
        shardckpt.average([tmp_path / "a.pt", tmp_path / "b.pt"], tmp_path / "out.pt")
    assert not (tmp_path / "out.pt").exists()


def test_a_damaged_file_is_neither_averaged_nor_compared(tmp_path):
    files = [tmp_path / "a.pt", tmp_path / "b.pt"]
    for file in files:
        torch.save({"w": torch.ones(10_000)}, file)
    flip(files[0], 20_000, 1)
    for call in (lambda: shardckpt.average(files, tmp_path / "out"), lambda: shardckpt.diff(*files)):
        with pytest.raises(shardckpt.DamagedError, match="a.pt"):
            call()
