// Zero-sized arrays must pass through pad, reduce, dot, concatenate, transpose and dynamic_update_slice,
// giving the identity or padding value where the result is not empty.
// rtol=0.0 atol=0.0 signed_zero=false
module {
  func.func public @main(%e: tensor<0x3xf32>, %x: tensor<2x3xf32>, %v: tensor<f32>, %i: tensor<i32>) -> (tensor<3x5xf32>, tensor<3xf32>, tensor<3xf32>, tensor<0xf32>, tensor<3x3xf32>, tensor<2x3xf32>, tensor<3x0xf32>, tensor<2x3xf32>, tensor<0x2xf32>) {
    %zero = stablehlo.constant dense<0.0> : tensor<f32>
    %low = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %0 = stablehlo.pad %e, %v, low = [2, 0], high = [1, 0], interior = [3, 1] : (tensor<0x3xf32>, tensor<f32>) -> tensor<3x5xf32>
    %1 = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [0] : (tensor<0x3xf32>, tensor<f32>) -> tensor<3xf32>
    %2 = stablehlo.reduce(%e init: %low) applies stablehlo.maximum across dimensions = [0] : (tensor<0x3xf32>, tensor<f32>) -> tensor<3xf32>
    %3 = stablehlo.reduce(%e init: %zero) applies stablehlo.add across dimensions = [1] : (tensor<0x3xf32>, tensor<f32>) -> tensor<0xf32>
    %4 = stablehlo.dot_general %e, %e, contracting_dims = [0] x [0] : (tensor<0x3xf32>, tensor<0x3xf32>) -> tensor<3x3xf32>
    %5 = stablehlo.concatenate %e, %x, %e, dim = 0 : (tensor<0x3xf32>, tensor<2x3xf32>, tensor<0x3xf32>) -> tensor<2x3xf32>
    %t = stablehlo.transpose %e, dims = [1, 0] : (tensor<0x3xf32>) -> tensor<3x0xf32>
    %6 = stablehlo.exponential %t : tensor<3x0xf32>
    %7 = stablehlo.dynamic_update_slice %x, %e, %i, %i : (tensor<2x3xf32>, tensor<0x3xf32>, tensor<i32>, tensor<i32>) -> tensor<2x3xf32>
    %s = stablehlo.slice %x [2:2, 0:3] : (tensor<2x3xf32>) -> tensor<0x3xf32>
    %8 = stablehlo.reshape %s : (tensor<0x3xf32>) -> tensor<0x2xf32>
    return %0, %1, %2, %3, %4, %5, %6, %7, %8 : tensor<3x5xf32>, tensor<3xf32>, tensor<3xf32>, tensor<0xf32>, tensor<3x3xf32>, tensor<2x3xf32>, tensor<3x0xf32>, tensor<2x3xf32>, tensor<0x2xf32>
  }
}
