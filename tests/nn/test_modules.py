"""Both layers as torch modules like any other: under loaders, offloading, assignment, casts and tracers."""

import copy
import io
import operator
import pickle

import accelerate
import pytest
import torch
import transformers
from cases import needs_jit_trace, random_matrix
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed

from mxfp4_mm import MXFP4Experts, MXFP4Linear, SwiGLU

K = 96
X = random_matrix(3, K, 0)
KINDS = {
    "linear": lambda **where: MXFP4Linear(K, 37, activation_bits=16, **where),
    "linear without bias": lambda **where: MXFP4Linear(K, 300, bias=False, **where),
    "gpt-oss experts": lambda **where: MXFP4Experts(3, K, 32, True, gate=SwiGLU.gpt_oss(), activation_bits=16, **where),
    "experts in halves": lambda **where: MXFP4Experts(11, K, 64, activation_bits=8, **where),
    "experts with another gate": lambda **where: MXFP4Experts(3, K, 32, gate=nn.GLU(), activation_bits=16, **where),
}
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


class Model(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        if isinstance(self.layer, MXFP4Linear):
            return self.layer(x)
        ids = torch.arange(2 * len(x), device=x.device).view(-1, 2) % 3
        return self.layer(x, ids, ids / 4 + 0.25)


@pytest.fixture(params=KINDS)
def make(request):
    """A function that gives a model of zeros."""
    return lambda **where: Model(KINDS[request.param](**where))


def random_state(model, seed):
    generator, state = torch.Generator().manual_seed(seed), {}
    for key, tensor in model.state_dict().items():
        low, high = (121, 125) if "scale" in key else (-4, 4) if "bias" in key else (0, 256)
        state[key] = torch.randint(low, high, tensor.shape, generator=generator).to(tensor.dtype)
    return state


@pytest.fixture
def state(make):
    return random_state(make(), 0)


@pytest.fixture
def model(make, state):
    model = make()
    model.load_state_dict(state)
    return model


def assert_holds(model, state):
    torch.testing.assert_close(dict(model.state_dict()), state, rtol=0, atol=0, check_device=False)


def assert_same(twin, model):
    assert_holds(twin, dict(model.state_dict()))
    assert torch.equal(twin(X), model(X)) and model(X).any()
    assert all(twin.get_parameter(key).packing for key in twin.state_dict() if "bias" not in key)


def test_every_key_names_a_parameter_that_reads_as_the_state_dict(model, state):
    parameters = dict(model.named_parameters())
    assert set(parameters) == set(state) and not list(model.buffers())
    for key, tensor in state.items():
        assert parameters[key].dtype == tensor.dtype and torch.equal(parameters[key], tensor)
        assert model.get_parameter(key).shape == tensor.shape and not parameters[key].requires_grad
    assert accelerate.utils.compute_module_sizes(model)[""] == sum(tensor.nbytes for tensor in state.values())


def test_from_pretrained_of_a_model_that_holds_the_layer(make, model, tmp_path):
    class Config(transformers.PreTrainedConfig):
        model_type = "holder"

    class Holder(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            self.layer, self.norm = make().layer, nn.RMSNorm(K)  # transformers needs a float parameter.
            self.post_init()

    holder = Holder(Config())
    holder.layer = model.layer
    holder.save_pretrained(tmp_path)
    for options in ({}, {"device_map": "cpu"}):
        loaded, report = Holder.from_pretrained(tmp_path, dtype=torch.bfloat16, output_loading_info=True, **options)
        assert not any(report.values())
        assert_same(Model(loaded.layer), model)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize("device_map", [None, {"": "cpu"}, "auto", {"layer": "disk", "other": "cpu"}], ids=str)
def test_accelerate_loads_and_dispatches(make, model, state, tmp_path, device_map, dtype):
    save_file(state, path := str(tmp_path / "model.safetensors"))
    with accelerate.init_empty_weights():
        empty = make()
        empty.other = nn.Identity()
    assert all(tensor.is_meta for tensor in empty.parameters())
    if device_map is None:
        empty.to_empty(device="cpu")  # As for any module: accelerate would not know where to put it.
    options = {"dtype": dtype, "offload_folder": tmp_path / "offload", "max_memory": {"cpu": "1GB"}}
    loaded = accelerate.load_checkpoint_and_dispatch(empty, path, device_map, **options)
    assert torch.equal(loaded(X), model(X)) and torch.equal(loaded(X), model(X))
    if "disk" not in str(device_map):
        assert_same(loaded, model)


@devices
@pytest.mark.parametrize("to_disk", [False, True])
def test_accelerate_offloads(model, state, tmp_path, device, to_disk):
    wanted = copy.deepcopy(model).to(device)(X.to(device))
    accelerate.disk_offload(model, tmp_path, device) if to_disk else accelerate.cpu_offload(model, device)
    for _ in range(2):
        with torch.inference_mode():
            assert torch.equal(model(X.to(device)), wanted)
        assert all(getattr(tensor, "packed", tensor).is_meta for tensor in model.parameters())
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert_holds(model, state)


@pytest.mark.parametrize("full", [False, True])
def test_distributed_checkpoints(make, model, state, full):
    options, twin = distributed.StateDictOptions(full_state_dict=full), make()
    saved = distributed.get_model_state_dict(model, options=options)
    torch.testing.assert_close(dict(saved), state, rtol=0, atol=0)
    distributed.set_model_state_dict(twin, saved, options=options)
    assert_same(twin, model)


@pytest.mark.parametrize("first", ["call", "compiled call", "load", "copy"])
def test_what_accelerate_puts_in_a_layer_is_right_whatever_comes_first(make, model, state, first):
    twin = make(device="meta")
    for key, tensor in (random_state(model, 1) if first == "load" else state).items():
        accelerate.utils.set_module_tensor_to_device(twin, key, "cpu", tensor)
    if first == "load":
        twin.load_state_dict(state)
    if first == "compiled call":
        torch.compiler.reset()
        assert torch.equal(torch.compile(twin, fullgraph=True, backend="aot_eager")(X), model(X))
    if first == "call":
        with torch.inference_mode():
            twin(X)
        twin.load_state_dict(state)
    assert_same(copy.deepcopy(twin) if first == "copy" else twin, model)


def test_transformers_does_not_initialize_a_layer_that_has_its_weights():
    gpt2 = transformers.GPT2Model(transformers.GPT2Config(n_embd=K, n_layer=1, n_head=1, vocab_size=8))
    gpt2.h[0].mlp.c_proj = layer = MXFP4Linear.from_linear(nn.Linear(K, K, dtype=torch.bfloat16))
    wanted = layer(X)
    for module in (gpt2.h[0].mlp, gpt2.h[0], gpt2.h, gpt2):  # The first initializes its child's weight.
        module._is_hf_initialized = False
    gpt2.init_weights()
    assert torch.equal(layer(X), wanted)


def test_tying_a_swapped_head_is_refused_and_its_codes_are_saved(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=40, tie_word_embeddings=True, **sizes))
    llama.lm_head = MXFP4Linear.from_linear(llama.lm_head)
    head = llama.lm_head.state_dict(prefix="lm_head.")
    with pytest.raises(TypeError, match=r"weight of an MXFP4Linear takes MXFP4 bytes.*tie_word_embeddings = False"):
        llama.tie_weights()
    llama.save_pretrained(tmp_path)
    saved = accelerate.utils.load_state_dict(str(tmp_path / "model.safetensors"))
    assert all(torch.equal(saved[key], tensor) for key, tensor in head.items()) and "model.embed_tokens.weight" in saved


WRITES = {
    "tensor": lambda layer, key, value: setattr(layer, key, value),
    "parameter": lambda layer, key, value: setattr(layer, key, nn.Parameter(value, requires_grad=False)),
    "data": lambda layer, key, value: setattr(getattr(layer, key), "data", value),
    "copy": lambda layer, key, value: getattr(layer, key).data.copy_(value),
}


@pytest.mark.parametrize("write", WRITES)
def test_what_is_assigned_is_used_and_saved(make, model, write):
    twin = make()
    for name, tensor in model.layer.state_dict().items():
        WRITES["copy" if "bias" in name else write](twin.layer, name, tensor)
        tensor.zero_() if "bias" not in name else None
    assert_same(twin, model)


def test_a_layer_takes_the_parameters_of_another(make, model):
    assigned, loaded = make(device="meta"), make()
    for name, parameter in model.layer.named_parameters():
        setattr(assigned.layer, name, parameter)
    loaded.load_state_dict(dict(model.named_parameters()))
    assert_same(assigned, model), assert_same(loaded, model)


def test_a_write_that_cannot_work_is_refused(model, state):
    for key in model.layer._keys:
        parameter, good = getattr(model.layer, key), state[f"layer.{key}"]
        for bad in (good[1:], good.float(), nn.Parameter(good.bfloat16()), None):
            with pytest.raises((TypeError, ValueError), match=key):
                setattr(model.layer, key, bad)
        for write in (torch.Tensor.zero_, nn.init.normal_, lambda own: own[0].zero_(), lambda own: own.data.add_(1)):
            with pytest.raises(TypeError, match="weights are packed"):
                write(parameter)
        with pytest.raises(TypeError, match="weights are packed"):
            torch.add(good, 1, out=parameter)
    assert_holds(model, state)


@pytest.mark.filterwarnings("ignore:.*copying from a non-meta")
def test_loading_into_a_meta_layer_needs_assign(make, model, state):
    empty = make(device="meta")
    with pytest.raises(RuntimeError, match="pass assign=True"):
        empty.load_state_dict(state)
    empty.load_state_dict(state, assign=True)
    assert_same(empty, model)
    allocated = make(device="meta").to_empty(device="cpu")
    allocated.load_state_dict(state)
    assert_same(allocated, model)


def test_a_functional_call_equals_loading(make, model, state):
    zeros, lent = make(), dict(state)
    assert torch.equal(torch.func.functional_call(zeros, lent, X, strict=True), model(X))
    assert torch.equal(torch.func.functional_call(make(device="meta"), dict(model.named_parameters()), X), model(X))
    assert all(lent[key] is state[key] for key in state) and not zeros(X).any()


@pytest.mark.parametrize("assign", [False, True])
def test_each_valid_tensor_loads_and_a_bad_or_missing_one_is_named_and_left(model, state, assign):
    other = random_state(model, 1)
    for key, tensor in other.items():
        without = {name: other[name] for name in other if name != key}
        for bad in (tensor[1:], None, *([] if "bias" in key else [tensor.int(), tensor.bfloat16()]), "missing"):
            model.load_state_dict(state)
            with pytest.raises(RuntimeError, match=key):
                model.load_state_dict(
                    copy.deepcopy(without | ({} if isinstance(bad, str) else {key: bad})), assign=assign
                )
            assert_holds(model, without | {key: state[key]})


@pytest.mark.parametrize("assign", [False, True])
def test_loading_when_torch_is_set_to_swap_tensors(make, model, state, assign, request):
    twin = make()
    torch.__future__.set_swap_module_params_on_conversion(True)
    request.addfinalizer(lambda: torch.__future__.set_swap_module_params_on_conversion(False))
    twin.load_state_dict(state, assign=assign)
    assert_same(twin, model)


def test_a_load_hook_runs_once_and_first(make, model, state):
    def rename(module, state_dict, *_):
        state_dict.update({key: state_dict.pop(f"{key}_old") for key in state})

    twin = make()
    twin.layer.register_load_state_dict_pre_hook(rename)
    twin.load_state_dict({f"{key}_old": tensor for key, tensor in state.items()})
    assert_same(twin, model)


def test_codes_may_be_int8_and_scales_e8m0(make, model, state):
    twin, codes = make(), [key for key in state if "bias" not in key and "scale" not in key]
    state |= {key: state[key].view(torch.float8_e8m0fnu) for key in state if "scale" in key}
    twin.load_state_dict(state | {key: state[key].view(torch.int8) for key in codes})
    assert_same(twin, model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_t5_casts_its_activations_to_the_weights_dtype(dtype):
    from transformers.models.t5.modeling_t5 import T5DenseActDense

    block = T5DenseActDense(transformers.T5Config(d_model=K, d_ff=64)).bfloat16().eval()
    block.wo = MXFP4Linear.from_linear(block.wo, activation_bits=16)
    x, wo = X.to(dtype), block.to(dtype).wo
    with torch.no_grad():
        wanted = wo(block.act(block.wi(x)))
        assert wo.weight.dtype == dtype and torch.equal(block(x), wanted)
        assert torch.equal(torch.compile(block, fullgraph=True, backend="aot_eager")(x), wanted)
        assert torch.equal(torch.export.export(block, (x,)).module()(x), wanted)
    with pytest.raises(TypeError, match="weights are packed"):
        wo.weight.norm()


def test_copies_and_pickles_are_whole_and_share_nothing(make, model, state):
    torch.save(model.layer, file := io.BytesIO())
    with torch.serialization.safe_globals([MXFP4Linear, MXFP4Experts, SwiGLU, nn.GLU, set]):
        safe = Model(torch.load(io.BytesIO(file.getvalue())))
    from_parameters = make()
    from_parameters.load_state_dict(pickle.loads(pickle.dumps(copy.deepcopy(dict(model.named_parameters())))))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), safe, from_parameters):
        assert_same(twin, model)
        twin.load_state_dict(make().state_dict())
    assert_holds(model, state)


def test_parameters_can_be_broadcast_as_torch_distributed_does(make, model):
    twin = make()
    for source, target in zip(model.parameters(), twin.parameters(), strict=True):
        target.detach().copy_(torch.cat([source.detach().view(-1)]).view(source.shape))
    assert_same(twin, model)


@pytest.mark.filterwarnings("ignore")
@needs_jit_trace
def test_jit_traces_it(model):
    x = random_matrix(3, K, 1)
    assert torch.equal(torch.jit.trace(model, X)(x), model(x))


def test_unfreezing_a_model_leaves_the_weights_frozen(model):
    wanted = model(X)
    with pytest.warns(UserWarning, match="MXFP4 weights stay frozen"):
        for parameter in model.requires_grad_().parameters():
            parameter.requires_grad = True
    assert all(tensor.requires_grad == ("bias" in key) for key, tensor in model.named_parameters())
    assert torch.equal(model(X), wanted)


@devices
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_the_input_and_the_biases(model, device, dtype):
    x = X.to(device)
    wanted = model.to(device, dtype)(x.to(dtype))
    with torch.autocast(device, dtype):
        for output in (model.float()(x.float()), model.bfloat16()(x), model.half()(x.half())):
            assert output.dtype == dtype and torch.equal(output, wanted)
        with pytest.raises(TypeError, match="x must have dtype"):
            model(x.double())


def test_meta_tensors_give_a_meta_result(model):
    wanted, output = model(X), model.to("meta")(X.to("meta"))
    assert output.is_meta and (output.shape, output.dtype) == (wanted.shape, wanted.dtype)


def test_a_half_loaded_layer_does_not_run(make, state):
    half = make(device="meta")
    half.load_state_dict({key: state[key] for key in state if "scale" not in key}, strict=False, assign=True)
    with pytest.raises(ValueError, match="cpu and meta"):
        half(X)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_saved_and_loaded(model, strict):
    torch.export.save(torch.export.export(model, (X,), strict=strict), file := io.BytesIO())
    assert torch.equal(torch.export.load(file).module()(X), model(X))


def test_a_compiled_layer_sees_new_weights_and_does_not_copy_them_into_cuda_graphs(make, model, state):
    def backend(graph, inputs):
        static.extend(x.dtype for x in inputs if hasattr(x, "_dynamo_static_input_type"))
        return graph

    twin, static = make(), []
    torch.compiler.reset()
    compiled = torch.compile(twin, fullgraph=True, backend=backend)
    assert not compiled(X).any() and static.count(torch.uint8) >= len(model.layer._keys)
    twin.half().bfloat16().load_state_dict(state, assign=True)
    assert torch.equal(compiled(X), model(X))


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "matmul", "iadd", "isub", "eq", "ne", "lt"])
def test_an_operator_on_the_weight_names_the_cause(name):
    weight, other = MXFP4Linear(64, 32).weight, torch.ones(32, 32, dtype=torch.bfloat16)
    for operands in ((weight, other), (other, weight), (weight, weight), (weight, 2)):
        with pytest.raises(TypeError, match="weights are packed"):
            getattr(operator, name)(*operands)


def test_operators_read_the_scales_bytes_and_the_weight_is_not_none():
    layer = MXFP4Linear.from_linear(torch.nn.Linear(64, 32))
    scales = layer.state_dict()["weight_scale"]
    assert (layer.weight_scale == scales).all() and torch.equal(200 - layer.weight_scale, 200 - scales)
    assert operator.ne(layer.weight, None) and layer.weight_scale in {layer.weight_scale}
