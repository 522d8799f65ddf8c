// Over a dense sweep of its saturating region tanh must never leave [-1, 1], and it must stay accurate for
// tiny, huge and non-finite arguments.
// rtol=2e-06 atol=0.0 signed_zero=true
module @jit_f attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<f32>, %arg1: tensor<f32>, %arg2: tensor<67xf32>) -> (tensor<i32> {jax.result_info = "result[0]"}, tensor<i32> {jax.result_info = "result[1]"}, tensor<67xf32> {jax.result_info = "result[2]"}) {
    %0 = stablehlo.iota dim = 0 : tensor<1048576xf32>
    %1 = stablehlo.broadcast_in_dim %arg1, dims = [] : (tensor<f32>) -> tensor<1048576xf32>
    %2 = stablehlo.multiply %1, %0 : tensor<1048576xf32>
    %3 = stablehlo.broadcast_in_dim %arg0, dims = [] : (tensor<f32>) -> tensor<1048576xf32>
    %4 = stablehlo.add %3, %2 : tensor<1048576xf32>
    %5 = stablehlo.negate %4 : tensor<1048576xf32>
    %6 = stablehlo.broadcast_in_dim %4, dims = [1] : (tensor<1048576xf32>) -> tensor<1x1048576xf32>
    %7 = stablehlo.broadcast_in_dim %5, dims = [1] : (tensor<1048576xf32>) -> tensor<1x1048576xf32>
    %8 = stablehlo.concatenate %6, %7, dim = 0 : (tensor<1x1048576xf32>, tensor<1x1048576xf32>) -> tensor<2x1048576xf32>
    %9 = stablehlo.tanh %8 : tensor<2x1048576xf32>
    %10 = stablehlo.abs %9 : tensor<2x1048576xf32>
    %cst = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %11 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<2x1048576xf32>
    %12 = stablehlo.compare GT, %10, %11, FLOAT : (tensor<2x1048576xf32>, tensor<2x1048576xf32>) -> tensor<2x1048576xi1>
    %13 = stablehlo.convert %12 : (tensor<2x1048576xi1>) -> tensor<2x1048576xi32>
    %c = stablehlo.constant dense<0> : tensor<i32>
    %14 = stablehlo.reduce(%13 init: %c) applies stablehlo.add across dimensions = [0, 1] : (tensor<2x1048576xi32>, tensor<i32>) -> tensor<i32>
    %15 = stablehlo.abs %9 : tensor<2x1048576xf32>
    %cst_0 = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %16 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<2x1048576xf32>
    %17 = stablehlo.subtract %16, %15 : tensor<2x1048576xf32>
    %18 = stablehlo.sqrt %17 : tensor<2x1048576xf32>
    %19 = stablehlo.compare NE, %18, %18, FLOAT : (tensor<2x1048576xf32>, tensor<2x1048576xf32>) -> tensor<2x1048576xi1>
    %20 = stablehlo.convert %19 : (tensor<2x1048576xi1>) -> tensor<2x1048576xi32>
    %c_1 = stablehlo.constant dense<0> : tensor<i32>
    %21 = stablehlo.reduce(%20 init: %c_1) applies stablehlo.add across dimensions = [0, 1] : (tensor<2x1048576xi32>, tensor<i32>) -> tensor<i32>
    %22 = stablehlo.tanh %arg2 : tensor<67xf32>
    return %14, %21, %22 : tensor<i32>, tensor<i32>, tensor<67xf32>
  }
}
