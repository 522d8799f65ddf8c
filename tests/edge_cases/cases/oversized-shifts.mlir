// Shifts by the bit width or more, or by a negative count (the spec is silent; expects XLA's rule: zero, or
// the sign fill for an arithmetic right shift).
// rtol=0.0 atol=0.0 signed_zero=false
module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<45xi8>, %arg1: tensor<45xi8>, %arg2: tensor<45xi32>, %arg3: tensor<45xi32>, %arg4: tensor<45xui32>, %arg5: tensor<45xui32>, %arg6: tensor<45xi64>, %arg7: tensor<45xi64>) -> (tensor<45xi8> {jax.result_info = "result[0]"}, tensor<45xi8> {jax.result_info = "result[1]"}, tensor<45xi8> {jax.result_info = "result[2]"}, tensor<45xi32> {jax.result_info = "result[3]"}, tensor<45xi32> {jax.result_info = "result[4]"}, tensor<45xi32> {jax.result_info = "result[5]"}, tensor<45xui32> {jax.result_info = "result[6]"}, tensor<45xui32> {jax.result_info = "result[7]"}, tensor<45xui32> {jax.result_info = "result[8]"}, tensor<45xi64> {jax.result_info = "result[9]"}, tensor<45xi64> {jax.result_info = "result[10]"}, tensor<45xi64> {jax.result_info = "result[11]"}, tensor<45xi32> {jax.result_info = "result[12]"}, tensor<45xi32> {jax.result_info = "result[13]"}, tensor<45xi32> {jax.result_info = "result[14]"}) {
    %0 = stablehlo.shift_left %arg0, %arg1 : tensor<45xi8>
    %1 = stablehlo.shift_right_logical %arg0, %arg1 : tensor<45xi8>
    %2 = stablehlo.shift_right_arithmetic %arg0, %arg1 : tensor<45xi8>
    %3 = stablehlo.shift_left %arg2, %arg3 : tensor<45xi32>
    %4 = stablehlo.shift_right_logical %arg2, %arg3 : tensor<45xi32>
    %5 = stablehlo.shift_right_arithmetic %arg2, %arg3 : tensor<45xi32>
    %6 = stablehlo.shift_left %arg4, %arg5 : tensor<45xui32>
    %7 = stablehlo.shift_right_logical %arg4, %arg5 : tensor<45xui32>
    %8 = stablehlo.shift_right_arithmetic %arg4, %arg5 : tensor<45xui32>
    %9 = stablehlo.shift_left %arg6, %arg7 : tensor<45xi64>
    %10 = stablehlo.shift_right_logical %arg6, %arg7 : tensor<45xi64>
    %11 = stablehlo.shift_right_arithmetic %arg6, %arg7 : tensor<45xi64>
    %c = stablehlo.constant dense<32> : tensor<i32>
    %12 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<i32>) -> tensor<45xi32>
    %13 = stablehlo.shift_left %arg2, %12 : tensor<45xi32>
    %c_0 = stablehlo.constant dense<32> : tensor<i32>
    %14 = stablehlo.broadcast_in_dim %c_0, dims = [] : (tensor<i32>) -> tensor<45xi32>
    %15 = stablehlo.shift_right_logical %arg2, %14 : tensor<45xi32>
    %c_1 = stablehlo.constant dense<32> : tensor<i32>
    %16 = stablehlo.broadcast_in_dim %c_1, dims = [] : (tensor<i32>) -> tensor<45xi32>
    %17 = stablehlo.shift_right_arithmetic %arg2, %16 : tensor<45xi32>
    return %0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %13, %15, %17 : tensor<45xi8>, tensor<45xi8>, tensor<45xi8>, tensor<45xi32>, tensor<45xi32>, tensor<45xi32>, tensor<45xui32>, tensor<45xui32>, tensor<45xui32>, tensor<45xi64>, tensor<45xi64>, tensor<45xi64>, tensor<45xi32>, tensor<45xi32>, tensor<45xi32>
  }
}
