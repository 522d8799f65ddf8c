// A product feeding both a row maximum and a subtraction must be rounded identically in both, so the
// shifted maximum is exactly zero and softmax stays finite.
// rtol=1e-05 atol=1e-30 signed_zero=false
module @jit_f attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<9x37xf32>, %arg1: tensor<f32>) -> (tensor<9x37xf32> {jax.result_info = "result[0]"}, tensor<9xf32> {jax.result_info = "result[1]"}) {
    %0 = stablehlo.broadcast_in_dim %arg1, dims = [] : (tensor<f32>) -> tensor<9x37xf32>
    %1 = stablehlo.multiply %arg0, %0 : tensor<9x37xf32>
    %cst = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %2 = stablehlo.reduce(%1 init: %cst) applies stablehlo.maximum across dimensions = [1] : (tensor<9x37xf32>, tensor<f32>) -> tensor<9xf32>
    %3 = stablehlo.broadcast_in_dim %2, dims = [0] : (tensor<9xf32>) -> tensor<9x1xf32>
    %4 = stablehlo.broadcast_in_dim %3, dims = [0, 1] : (tensor<9x1xf32>) -> tensor<9x37xf32>
    %5 = stablehlo.subtract %1, %4 : tensor<9x37xf32>
    %6 = stablehlo.exponential %5 : tensor<9x37xf32>
    %cst_0 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %7 = stablehlo.reduce(%6 init: %cst_0) applies stablehlo.add across dimensions = [1] : (tensor<9x37xf32>, tensor<f32>) -> tensor<9xf32>
    %8 = stablehlo.broadcast_in_dim %7, dims = [0] : (tensor<9xf32>) -> tensor<9x1xf32>
    %9 = stablehlo.broadcast_in_dim %8, dims = [0, 1] : (tensor<9x1xf32>) -> tensor<9x37xf32>
    %10 = stablehlo.divide %6, %9 : tensor<9x37xf32>
    %cst_1 = stablehlo.constant dense<0xFF800000> : tensor<f32>
    %11 = stablehlo.reduce(%5 init: %cst_1) applies stablehlo.maximum across dimensions = [1] : (tensor<9x37xf32>, tensor<f32>) -> tensor<9xf32>
    return %10, %11 : tensor<9x37xf32>, tensor<9xf32>
  }
}
