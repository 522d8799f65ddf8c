// Adding +0 turns -0 into +0 while subtracting it does not, 0-x is not -x, and constants +0 and -0 must not
// be merged.
// rtol=0.0 atol=0.0 signed_zero=true
module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<25xf32>, %arg1: tensor<25xf32>) -> (tensor<25xf32> {jax.result_info = "result[0]"}, tensor<25xf32> {jax.result_info = "result[1]"}, tensor<25xf32> {jax.result_info = "result[2]"}, tensor<25xf32> {jax.result_info = "result[3]"}, tensor<25xf32> {jax.result_info = "result[4]"}, tensor<25xf32> {jax.result_info = "result[5]"}, tensor<25xf32> {jax.result_info = "result[6]"}, tensor<25xf32> {jax.result_info = "result[7]"}, tensor<25xf32> {jax.result_info = "result[8]"}, tensor<25xf32> {jax.result_info = "result[9]"}, tensor<25xf32> {jax.result_info = "result[10]"}) {
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %0 = stablehlo.broadcast_in_dim %cst, dims = [] : (tensor<f32>) -> tensor<25xf32>
    %1 = stablehlo.add %arg0, %0 : tensor<25xf32>
    %cst_0 = stablehlo.constant dense<-0.000000e+00> : tensor<f32>
    %2 = stablehlo.broadcast_in_dim %cst_0, dims = [] : (tensor<f32>) -> tensor<25xf32>
    %3 = stablehlo.add %arg0, %2 : tensor<25xf32>
    %cst_1 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %4 = stablehlo.broadcast_in_dim %cst_1, dims = [] : (tensor<f32>) -> tensor<25xf32>
    %5 = stablehlo.subtract %arg0, %4 : tensor<25xf32>
    %cst_2 = stablehlo.constant dense<-0.000000e+00> : tensor<f32>
    %6 = stablehlo.broadcast_in_dim %cst_2, dims = [] : (tensor<f32>) -> tensor<25xf32>
    %7 = stablehlo.subtract %arg0, %6 : tensor<25xf32>
    %cst_3 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %8 = stablehlo.broadcast_in_dim %cst_3, dims = [] : (tensor<f32>) -> tensor<25xf32>
    %9 = stablehlo.subtract %8, %arg0 : tensor<25xf32>
    %10 = stablehlo.negate %arg0 : tensor<25xf32>
    %11 = stablehlo.subtract %arg0, %arg1 : tensor<25xf32>
    %12 = stablehlo.negate %11 : tensor<25xf32>
    %cst_4 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %13 = stablehlo.broadcast_in_dim %cst_4, dims = [] : (tensor<f32>) -> tensor<25xf32>
    %14 = stablehlo.add %arg0, %13 : tensor<25xf32>
    %cst_5 = stablehlo.constant dense<1.000000e+00> : tensor<f32>
    %15 = stablehlo.broadcast_in_dim %cst_5, dims = [] : (tensor<f32>) -> tensor<25xf32>
    %16 = stablehlo.divide %15, %14 : tensor<25xf32>
    %cst_6 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %17 = stablehlo.broadcast_in_dim %cst_6, dims = [] : (tensor<f32>) -> tensor<25xf32>
    %18 = stablehlo.multiply %arg0, %17 : tensor<25xf32>
    %cst_7 = stablehlo.constant dense<-0.000000e+00> : tensor<f32>
    %19 = stablehlo.broadcast_in_dim %cst_7, dims = [] : (tensor<f32>) -> tensor<25xf32>
    %20 = stablehlo.multiply %arg0, %19 : tensor<25xf32>
    %21 = stablehlo.abs %arg0 : tensor<25xf32>
    return %1, %3, %5, %7, %9, %10, %12, %16, %18, %20, %21 : tensor<25xf32>, tensor<25xf32>, tensor<25xf32>, tensor<25xf32>, tensor<25xf32>, tensor<25xf32>, tensor<25xf32>, tensor<25xf32>, tensor<25xf32>, tensor<25xf32>, tensor<25xf32>
  }
}
