// Negative edge padding crops after interior padding is inserted, may remove every input element, and does
// not cancel against a later positive pad.
// rtol=0.0 atol=0.0 signed_zero=false
module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<5x7xf32>, %arg1: tensor<f32>) -> (tensor<2x4xf32> {jax.result_info = "result[0]"}, tensor<12x12xf32> {jax.result_info = "result[1]"}, tensor<7x22xf32> {jax.result_info = "result[2]"}, tensor<3x9xf32> {jax.result_info = "result[3]"}, tensor<0x7xf32> {jax.result_info = "result[4]"}, tensor<5x7xf32> {jax.result_info = "result[5]"}, tensor<12x12xf32> {jax.result_info = "result[6]"}) {
    %0 = stablehlo.pad %arg0, %arg1, low = [-1, 0], high = [-2, -3], interior = [0, 0] : (tensor<5x7xf32>, tensor<f32>) -> tensor<2x4xf32>
    %1 = stablehlo.pad %arg0, %arg1, low = [-2, 3], high = [1, -4], interior = [2, 1] : (tensor<5x7xf32>, tensor<f32>) -> tensor<12x12xf32>
    %2 = stablehlo.pad %arg0, %arg1, low = [-1, -5], high = [-1, 2], interior = [1, 3] : (tensor<5x7xf32>, tensor<f32>) -> tensor<7x22xf32>
    %3 = stablehlo.pad %arg0, %arg1, low = [-5, 1], high = [3, 1], interior = [0, 0] : (tensor<5x7xf32>, tensor<f32>) -> tensor<3x9xf32>
    %4 = stablehlo.pad %arg0, %arg1, low = [-2, 0], high = [-3, 0], interior = [0, 0] : (tensor<5x7xf32>, tensor<f32>) -> tensor<0x7xf32>
    %5 = stablehlo.pad %arg0, %arg1, low = [-1, 0], high = [-2, -3], interior = [0, 0] : (tensor<5x7xf32>, tensor<f32>) -> tensor<2x4xf32>
    %6 = stablehlo.pad %5, %arg1, low = [1, 0], high = [2, 3], interior = [0, 0] : (tensor<2x4xf32>, tensor<f32>) -> tensor<5x7xf32>
    %7 = stablehlo.multiply %arg0, %arg0 : tensor<5x7xf32>
    %cst = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %8 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<5x7xf32>
    %9 = stablehlo.add %7, %8 : tensor<5x7xf32>
    %10 = stablehlo.pad %9, %arg1, low = [-2, 3], high = [1, -4], interior = [2, 1] : (tensor<5x7xf32>, tensor<f32>) -> tensor<12x12xf32>
    %cst_0 = stablehlo.constant dense<2.000000e+00> : tensor<f32>
    %11 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<12x12xf32>
    %12 = stablehlo.multiply %10, %11 : tensor<12x12xf32>
    return %0, %1, %2, %3, %4, %6, %12 : tensor<2x4xf32>, tensor<12x12xf32>, tensor<7x22xf32>, tensor<3x9xf32>, tensor<0x7xf32>, tensor<5x7xf32>, tensor<12x12xf32>
  }
}
