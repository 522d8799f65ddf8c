// Vectorised reciprocal, rsqrt, exp, log and sigmoid must give the IEEE answers at zeros, infinities, NaN
// and the edge of overflow.
// rtol=1e-05 atol=0.0 signed_zero=true
module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<67xf32>) -> (tensor<67xf32> {jax.result_info = "result[0]"}, tensor<67xf32> {jax.result_info = "result[1]"}, tensor<67xf32> {jax.result_info = "result[2]"}, tensor<67xf32> {jax.result_info = "result[3]"}, tensor<67xf32> {jax.result_info = "result[4]"}, tensor<67xi1> {jax.result_info = "result[5]"}, tensor<67xf32> {jax.result_info = "result[6]"}, tensor<67xf32> {jax.result_info = "result[7]"}, tensor<67xf32> {jax.result_info = "result[8]"}) {
    %cst = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %0 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<67xf32>
    %1 = stablehlo.divide %0, %arg0 : tensor<67xf32>
    %2 = stablehlo.rsqrt %arg0 : tensor<67xf32>
    %3 = stablehlo.exponential %arg0 : tensor<67xf32>
    %4 = stablehlo.log %arg0 : tensor<67xf32>
    %5 = stablehlo.negate %arg0 : tensor<67xf32>
    %6 = stablehlo.exponential %5 : tensor<67xf32>
    %cst_0 = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %7 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<67xf32>
    %8 = stablehlo.add %7, %6 : tensor<67xf32>
    %cst_1 = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %9 = stablehlo.broadcast_in_dim %cst_1, dims = [] : (tensor<f32>) -> tensor<67xf32>
    %10 = stablehlo.divide %9, %8 : tensor<67xf32>
    %11 = stablehlo.exponential %arg0 : tensor<67xf32>
    %12 = stablehlo.is_finite %11 : (tensor<67xf32>) -> tensor<67xi1>
    %13 = stablehlo.sqrt %arg0 : tensor<67xf32>
    %14 = stablehlo.exponential_minus_one %arg0 : tensor<67xf32>
    %15 = stablehlo.log_plus_one %arg0 : tensor<67xf32>
    return %1, %2, %3, %4, %10, %12, %13, %14, %15 : tensor<67xf32>, tensor<67xf32>, tensor<67xf32>, tensor<67xf32>, tensor<67xf32>, tensor<67xi1>, tensor<67xf32>, tensor<67xf32>, tensor<67xf32>
  }
}
