"""Counts against modules whose sizes are worked out by hand."""

import bitsandbytes
import torch
from torch import nn

from steadybench.hf.models import census


def test_tied_weights_count_once():
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10))
    model[1].weight = model[0].weight
    assert census.parameter_count(model) == 50
    assert census.weight_bytes(model) == 200


def test_buffers_and_loose_tensors_are_bytes_but_not_parameters():
    model = nn.Linear(4, 4, bias=False)
    model.register_buffer("table", torch.zeros(8, dtype=torch.int64), persistent=False)
    model.loose = torch.zeros(3, dtype=torch.float16)
    assert census.parameter_count(model) == 16
    assert census.weight_bytes(model) == 64 + 64 + 6


def test_views_count_the_memory_that_they_reach():
    model, block = nn.Module(), torch.zeros(100)
    model.first, model.overlapping, model.apart = block[:10], block[5:20], block[50:60]
    model.repeated, model.empty = torch.zeros(2).expand(1000, 2), torch.zeros(0)
    assert census.weight_bytes(model) == 4 * (20 + 10 + 2)


def test_an_offloaded_weight_is_a_parameter_that_holds_no_memory():
    model = nn.Sequential(nn.Linear(2, 2, device="meta"), nn.Linear(2, 3))
    assert (census.parameter_count(model), census.weight_bytes(model)) == (15, 36)
    assert census.devices(model) == [torch.device("cpu")]


def test_dtypes_come_by_their_share_of_the_numbers():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(9, 9, dtype=torch.bfloat16))
    assert census.float_dtypes(model) == ["bfloat16", "float32"]


def test_a_4_bit_layer_counts_unpacked_and_with_its_scales():
    layer = bitsandbytes.nn.Linear4bit(128, 64, bias=False, compress_statistics=False, quant_type="nf4").to("cpu")
    assert census.parameter_count(layer) == 8192
    assert census.weight_bytes(layer) == 8192 // 2 + 8192 // 64 * 4 + 16 * 4
    assert census.quantized_modules(layer) == [layer] and census.float_dtypes(layer) == []


def test_weights_packed_into_a_buffer_count_unpacked():
    layer = nn.Module()
    layer.in_features, layer.out_features, layer.bias = 16, 4, nn.Parameter(torch.zeros(4))
    layer.register_buffer("qweight", torch.zeros(2, 4, dtype=torch.int32))
    layer.scales = nn.Parameter(torch.zeros(4))
    assert (census.parameter_count(layer), census.weight_bytes(layer)) == (68, 64)
    assert census.quantized_modules(layer) == [layer]
