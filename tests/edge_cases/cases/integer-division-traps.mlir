// Integer division by zero and MIN/-1 must not trap (values are implementation-defined; expects XLA's: x/0
// is all ones, x%0 is x, MIN/-1 is MIN, MIN%-1 is 0).
// rtol=0.0 atol=0.0 signed_zero=false
module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<49xi8>, %arg1: tensor<49xi8>, %arg2: tensor<49xi32>, %arg3: tensor<49xi32>, %arg4: tensor<49xi64>, %arg5: tensor<49xi64>, %arg6: tensor<49xui8>, %arg7: tensor<49xui8>, %arg8: tensor<49xui32>, %arg9: tensor<49xui32>) -> (tensor<49xi8> {jax.result_info = "result[0]"}, tensor<49xi8> {jax.result_info = "result[1]"}, tensor<49xi32> {jax.result_info = "result[2]"}, tensor<49xi32> {jax.result_info = "result[3]"}, tensor<49xi64> {jax.result_info = "result[4]"}, tensor<49xi64> {jax.result_info = "result[5]"}, tensor<49xui8> {jax.result_info = "result[6]"}, tensor<49xui8> {jax.result_info = "result[7]"}, tensor<49xui32> {jax.result_info = "result[8]"}, tensor<49xui32> {jax.result_info = "result[9]"}, tensor<49xi32> {jax.result_info = "result[10]"}, tensor<49xi32> {jax.result_info = "result[11]"}, tensor<49xi32> {jax.result_info = "result[12]"}, tensor<49xi32> {jax.result_info = "result[13]"}, tensor<49xi32> {jax.result_info = "result[14]"}, tensor<49xi32> {jax.result_info = "result[15]"}) {
    %0 = stablehlo.divide %arg0, %arg1 : tensor<49xi8>
    %1 = stablehlo.remainder %arg0, %arg1 : tensor<49xi8>
    %2 = stablehlo.divide %arg2, %arg3 : tensor<49xi32>
    %3 = stablehlo.remainder %arg2, %arg3 : tensor<49xi32>
    %4 = stablehlo.divide %arg4, %arg5 : tensor<49xi64>
    %5 = stablehlo.remainder %arg4, %arg5 : tensor<49xi64>
    %6 = stablehlo.divide %arg6, %arg7 : tensor<49xui8>
    %7 = stablehlo.remainder %arg6, %arg7 : tensor<49xui8>
    %8 = stablehlo.divide %arg8, %arg9 : tensor<49xui32>
    %9 = stablehlo.remainder %arg8, %arg9 : tensor<49xui32>
    %c = stablehlo.constant dense<0> : tensor<i32>
    %10 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<49xi32>
    %11 = stablehlo.divide %arg2, %10 : tensor<49xi32>
    %c_0 = stablehlo.constant dense<0> : tensor<i32>
    %12 = stablehlo.broadcast_in_dim %c_0, dims = [] : (tensor<i32>) -> tensor<49xi32>
    %13 = stablehlo.remainder %arg2, %12 : tensor<49xi32>
    %c_1 = stablehlo.constant dense<-1> : tensor<i32>
    %14 = stablehlo.broadcast_in_dim %c_1, dims = [] : (tensor<i32>) -> tensor<49xi32>
    %15 = stablehlo.divide %arg2, %14 : tensor<49xi32>
    %c_2 = stablehlo.constant dense<-1> : tensor<i32>
    %16 = stablehlo.broadcast_in_dim %c_2, dims = [] : (tensor<i32>) -> tensor<49xi32>
    %17 = stablehlo.remainder %arg2, %16 : tensor<49xi32>
    %c_3 = stablehlo.constant dense<4> : tensor<i32>
    %18 = stablehlo.broadcast_in_dim %c_3, dims = [] : (tensor<i32>) -> tensor<49xi32>
    %19 = stablehlo.divide %arg2, %18 : tensor<49xi32>
    %c_4 = stablehlo.constant dense<4> : tensor<i32>
    %20 = stablehlo.broadcast_in_dim %c_4, dims = [] : (tensor<i32>) -> tensor<49xi32>
    %21 = stablehlo.remainder %arg2, %20 : tensor<49xi32>
    return %0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %11, %13, %15, %17, %19, %21 : tensor<49xi8>, tensor<49xi8>, tensor<49xi32>, tensor<49xi32>, tensor<49xi64>, tensor<49xi64>, tensor<49xui8>, tensor<49xui8>, tensor<49xui32>, tensor<49xui32>, tensor<49xi32>, tensor<49xi32>, tensor<49xi32>, tensor<49xi32>, tensor<49xi32>, tensor<49xi32>
  }
}
