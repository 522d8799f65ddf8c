// x*0, x-x, x/x, 0/x and self-comparisons must not fold to constants, because x may be NaN, infinite or a
// signed zero.
// rtol=0.0 atol=0.0 signed_zero=true
module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<67xf32>) -> (tensor<67xf32> {jax.result_info = "result[0]"}, tensor<67xf32> {jax.result_info = "result[1]"}, tensor<67xf32> {jax.result_info = "result[2]"}, tensor<67xf32> {jax.result_info = "result[3]"}, tensor<67xi1> {jax.result_info = "result[4]"}, tensor<67xi1> {jax.result_info = "result[5]"}, tensor<67xi1> {jax.result_info = "result[6]"}, tensor<67xf32> {jax.result_info = "result[7]"}, tensor<67xi1> {jax.result_info = "result[8]"}) {
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %0 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<67xf32>
    %1 = stablehlo.multiply %arg0, %0 : tensor<67xf32>
    %2 = stablehlo.subtract %arg0, %arg0 : tensor<67xf32>
    %3 = stablehlo.divide %arg0, %arg0 : tensor<67xf32>
    %cst_0 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %4 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<67xf32>
    %5 = stablehlo.divide %4, %arg0 : tensor<67xf32>
    %6 = stablehlo.compare EQ, %arg0, %arg0, FLOAT : (tensor<67xf32>, tensor<67xf32>) -> tensor<67xi1>
    %7 = stablehlo.compare NE, %arg0, %arg0, FLOAT : (tensor<67xf32>, tensor<67xf32>) -> tensor<67xi1>
    %8 = stablehlo.compare GE, %arg0, %arg0, FLOAT : (tensor<67xf32>, tensor<67xf32>) -> tensor<67xi1>
    %cst_1 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %9 = stablehlo.broadcast_in_dim %cst_1, dims = [] : (tensor<f32>) -> tensor<67xf32>
    %10 = stablehlo.multiply %arg0, %9 : tensor<67xf32>
    %cst_2 = stablehlo.constant dense<2.000000e+00> : tensor<f32>
    %11 = stablehlo.broadcast_in_dim %cst_2, dims = [] : (tensor<f32>) -> tensor<67xf32>
    %12 = stablehlo.add %11, %10 : tensor<67xf32>
    %cst_3 = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %13 = stablehlo.broadcast_in_dim %cst_3, dims = [] : (tensor<f32>) -> tensor<67xf32>
    %14 = stablehlo.compare LT, %arg0, %13, FLOAT : (tensor<67xf32>, tensor<67xf32>) -> tensor<67xi1>
    %15 = stablehlo.not %14 : tensor<67xi1>
    return %1, %2, %3, %5, %6, %7, %8, %12, %15 : tensor<67xf32>, tensor<67xf32>, tensor<67xf32>, tensor<67xf32>, tensor<67xi1>, tensor<67xi1>, tensor<67xi1>, tensor<67xf32>, tensor<67xi1>
  }
}
