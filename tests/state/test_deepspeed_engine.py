"""What an engine keeps beside its tensors, in each version's own place."""

import logging
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.rank_states import Holder, failure_of, warnings_of
from support.ranks import on_ranks
from support.setups import DeepSpeed, Model, build, tokens
from support.trees import assert_same

import shardckpt
from shardckpt.integrations.dcp import Writer

deepspeed = pytest.importorskip("deepspeed")
pytestmark = pytest.mark.slow


def scale_of(engine):
    wrapper = engine.optimizer
    holder = getattr(wrapper, "loss_scale_config", None) or getattr(wrapper, "loss_scaler", wrapper)
    return holder.cur_scale, holder.cur_iter, holder.last_overflow_iter


def loss_scales(root):
    for kind in ("zero0+fp16", "zero3+fp16"):
        first, second = build(kind, 0), build(kind, 1)
        first.train(range(5))
        shardckpt.save(first.engine, root / kind)
        shardckpt.resume(second.engine, root / kind)
        assert scale_of(second.engine) == scale_of(first.engine) and scale_of(first.engine)[0] > 16
    del first.engine.optimizer.loss_scaler.cur_iter
    with pytest.raises(shardckpt.UnsupportedError, match=f"DeepSpeed {deepspeed.__version__} .*cur_iter"):
        shardckpt.save(first.engine, root / "never")
    del second.engine.optimizer.sub_group_to_group_id
    with pytest.raises(shardckpt.UnsupportedError, match=f"DeepSpeed {deepspeed.__version__} .*sub_group_to_group_id"):
        shardckpt.resume(second.engine, root / kind)


@pytest.mark.oldest
def test_the_loss_scale_is_restored_and_a_missing_attribute_names_the_version(tmp_path):
    on_ranks(1, loss_scales, tmp_path)
    assert not (tmp_path / "never").exists()


def autocast_scales(root):
    for kind in ("zero0", "zero2", "zero3"):
        engines = [DeepSpeed(kind, 0, torch_autocast={"enabled": True, "dtype": "float16"}).engine for _ in range(2)]
        first, second = (
            engine.torch_autocast_z0_gradscaler if kind == "zero0" else engine.optimizer.torch_autocast_gradscaler
            for engine in engines
        )
        first.load_state_dict({**first.state_dict(), "scale": 8.0, "_growth_tracker": 3})
        shardckpt.save(engines[0], root / kind)
        shardckpt.resume(engines[1], root / kind)
        assert second.state_dict() == first.state_dict() and second.get_scale() == 8


def test_the_loss_scale_of_torch_autocast_is_restored(tmp_path):
    on_ranks(1, autocast_scales, tmp_path)


def unmanaged(run):
    said, warned = [], []
    logging.getLogger("shardckpt").addFilter(lambda record: said.append(record.getMessage()))
    engine = DeepSpeed("zero2+accumulate", 0, managed_gradient_accumulation=False).engine
    for action in ("backward", "backward", "backward", "step", "backward", "step"):
        engine.step() if action == "step" else engine.backward(engine(tokens(0, 0)))
        shardckpt.save(engine, run)
        warned.append(any("middle of gradient accumulation" in text for text in said))
        said.clear()
    return warned


def test_unmanaged_accumulation_warns_exactly_while_gradients_wait(run):
    assert on_ranks(1, unmanaged, run) == [[True, True, True, False, True, False]]


def with_schedules(folder):
    steps = {"require_steps": 1, "seq_per_step": 2}
    dropping = {"enabled": True, "total_layer_num": 2, "random_ltd_layer_num": 1, "random_ltd_layer_id": [0]}
    dropping.update(model_mask_name=None, model_type="decoder", hidden_state_order="batch_seq_dim")
    dropping["random_ltd_schedule"] = {"min_value": 2, "max_value": 64, "schedule_type": "fixed_linear"}
    dropping["random_ltd_schedule"]["schedule_config"] = steps
    length = {"difficulty_type": "value", "clustering_type": "single_cluster", "schedule_type": "fixed_linear"}
    length.update(
        min_difficulty=8, max_difficulty=64, schedule_config={"total_curriculum_step": 9, "difficulty_step": 8}
    )
    curriculum = {"enabled": True, "data_cluster_path": str(folder), "curriculum_metrics": {"length": length}}
    sampling = {"enabled": True, "num_workers": 0, "curriculum_learning": curriculum}
    efficiency = {"enabled": True, "data_sampling": sampling, "data_routing": {"enabled": True, "random_ltd": dropping}}
    config = {"train_micro_batch_size_per_gpu": 2, "data_efficiency": efficiency}
    data = torch.utils.data.TensorDataset(torch.arange(120).view(40, 3) % 11)
    model = Model()
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    return deepspeed.initialize(
        model=model, optimizer=torch.optim.SGD(model.parameters()), training_data=data, config=config
    )[0]


def data_schedules(root):
    first, second = with_schedules(root), with_schedules(root)
    batches = iter(first.training_dataloader.data_sampler)
    for _ in range(3):
        next(batches)
    first.random_ltd_scheduler.update_seq(5)
    shardckpt.save(first, root / "run")
    expected = [next(batches) for _ in range(3)]
    shardckpt.resume(second, root / "run")
    assert second.random_ltd_scheduler.get_current_seq() == first.random_ltd_scheduler.get_current_seq() > 2
    batches = iter(second.training_dataloader.data_sampler)
    assert [next(batches) for _ in range(3)] == expected


def test_the_curriculum_and_random_ltd_go_on_where_they_were(tmp_path):
    on_ranks(1, data_schedules, tmp_path)


def refusals(run):
    engine = build("zero3", 0).engine
    engine._config.zero_config.zero_quantized_gradients = True  # whose kernels need a GPU
    with pytest.raises(shardckpt.UnsupportedError, match=r"ZeRO\+\+ quantization"):
        shardckpt.save(engine, run)
    engine = build("zero2", 0).engine
    engine.optimizer.__class__ = type("NewOptimizer", (type(engine.optimizer),), {})
    with pytest.raises(shardckpt.UnsupportedError, match="NewOptimizer"):
        shardckpt.save(engine, run)


def test_what_is_not_supported_is_refused_by_name_before_any_write(run):
    on_ranks(1, refusals, run)
    assert not run.exists()


def channels_last(seed):
    torch.manual_seed(seed)
    model = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    config = {"train_micro_batch_size_per_gpu": 2, "bf16": {"enabled": True}}
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    deepspeed.DeepSpeedEngine._broadcast_model = lambda _: None  # which in 0.20 fails on such parameters
    return deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)[0]


def strided_masters(run):
    def step(engine):
        engine.backward(loss := engine(torch.arange(54.0).view(2, 3, 3, 3).bfloat16() / 54).float().square().mean())
        engine.step()
        return loss.item()

    first, second = channels_last(0), channels_last(1)
    step(first)
    shardckpt.save(first, run)
    shardckpt.resume(second, run)
    assert [step(second) for _ in range(3)] == [step(first) for _ in range(3)]


def test_channels_last_parameters_at_stage_0(run):
    on_ranks(1, strided_masters, run)


def resume_in_a_record(run, kind):
    first, second = build(kind, 0), build(kind, 1)
    first.train(range(2))
    shardckpt.save({"all": SimpleNamespace(engine=first.engine)}, run)
    assert shardckpt.resume({"all": SimpleNamespace(engine=second.engine)}, run) == 2
    assert_same(second.gathered(), first.gathered())
    assert second.train(range(2, 4)) == first.train(range(2, 4))


@pytest.mark.parametrize("kind", ["zero2+bf16", "zero3"])
def test_an_engine_may_be_the_field_of_a_record(run, kind):
    on_ranks(2, resume_in_a_record, run, kind)


def load_weights_alone(run):
    first, second = build("zero2", 0), build("zero2", 1)
    shardckpt.save({"all": SimpleNamespace(engine=dict(first.engine.state_dict()))}, run)  # as 1.1 saved such a record
    shardckpt.load({"all": SimpleNamespace(engine=second.engine)}, run, strict=False)
    assert second.train(range(2)) == first.train(range(2))


def test_it_takes_the_weights_that_earlier_releases_saved_there(run):
    on_ranks(1, load_weights_alone, run)


def inside_objects(run):
    engine = build("zero2", 0).engine
    with pytest.raises(shardckpt.UnsupportedError, match="all.engine is an engine, whose state_dict.. lacks its optim"):
        shardckpt.save({"all": Holder({"engine": engine})}, run / "never")
    shardckpt.save(state := {"all": Holder({"model": engine.module})}, run)
    with pytest.raises(shardckpt.MismatchError, match="whose next step would undo this load"):
        shardckpt.load(state, run)

    engine = build("zero3", 0).engine
    for inner in (engine, engine.module):
        kind, message, _ = failure_of(shardckpt.save, {"all": Holder({"engine": inner})}, run / "never")
        assert kind is shardckpt.UnsupportedError and "its state_dict() has no weights" in message
    empty = engine.module.state_dict()
    for entry in (empty, Holder({"model": empty}), {name: each.clone() for name, each in empty.items()}):
        with pytest.raises(
            shardckpt.UnsupportedError, match="is empty, as a state_dict.. has the weights under ZeRO-3"
        ):
            shardckpt.save({"x": entry}, run / "never")
    with pytest.raises(dcp.CheckpointException, match="under ZeRO-3"):
        dcp.save({"model": empty}, storage_writer=Writer(run / "never"))
    shardckpt.save({"weights": dict(engine.module.named_parameters()), "losses": torch.empty(0)}, run)
    with deepspeed.zero.GatheredParameters(list(engine.module.parameters())):
        assert warnings_of(shardckpt.save, {"all": Holder({"model": engine.module})}, run) == ""


def test_an_engine_that_shows_only_its_state_dict_is_refused(run):
    on_ranks(1, inside_objects, run)
    assert not (run / "never").exists()
