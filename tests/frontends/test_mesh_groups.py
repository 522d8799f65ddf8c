"""Since jax 0.12, a collective may name axes of a mesh in place of listing its groups."""

import pytest

import tensorweld as tw
from tensorweld.formats.stablehlo import import_module, parse_module

INLINE = '#stablehlo.mesh<axes = [#stablehlo.mesh_axis<name = "a", size = 2>, #stablehlo.mesh_axis<name = "b", size = 3>]>'


def groups(mesh: str, *axes: str) -> tuple[tuple[int, ...], ...]:
    listed = ", ".join(f"#stablehlo.axis_ref<name = {axis}>" for axis in axes)
    text = f"""module attributes {{mhlo.num_partitions = 6 : i32}} {{
      sdy.mesh @mesh = <["a"=2, "b"=3]>
      func.func @main(%x: tensor<1xf32>) -> tensor<?xf32> {{
        %y = "stablehlo.all_gather"(%x) <{{all_gather_dim = 0 : i64, use_global_device_ids,
          channel_handle = #stablehlo.channel_handle<handle = 1, type = 1>,
          replica_groups = #stablehlo.replica_group_mesh_axes<mesh = {mesh}, axes = [{listed}]>}}> : (tensor<1xf32>) -> tensor<?xf32>
        return %y : tensor<?xf32>
      }}
    }}"""
    return import_module(parse_module(text)).results[0].op.groups


@pytest.mark.parametrize("mesh", ["@mesh", INLINE])
def test_groups_run_along_the_axes_in_their_order(mesh):
    assert groups(mesh, '"a"') == ((0, 3), (1, 4), (2, 5))
    assert groups(mesh, '"b"') == ((0, 1, 2), (3, 4, 5))
    assert groups(mesh, '"b"', '"a"') == ((0, 3, 1, 4, 2, 5),)


@pytest.mark.parametrize(
    ("mesh", "axis", "message"),
    [
        ("@mesh", '"c"', "distinct axes"),
        ("@other", '"a"', "distinct axes"),
        ("@mesh", '"a", sub_axis_info = (1)2', "whole axes"),
    ],
)
def test_other_axes_are_refused(mesh, axis, message):
    with pytest.raises(tw.TensorweldError, match=message):
        groups(mesh, axis)
