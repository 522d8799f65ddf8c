// Integer arithmetic must wrap at its own width before it is widened or compared (overflow is
// implementation-defined; expects two's complement, as in XLA).
// rtol=0.0 atol=0.0 signed_zero=false
module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<67xui8>, %arg1: tensor<67xi8>, %arg2: tensor<67xi32>) -> (tensor<67xi32> {jax.result_info = "result[0]"}, tensor<67xui8> {jax.result_info = "result[1]"}, tensor<67xf32> {jax.result_info = "result[2]"}, tensor<67xi32> {jax.result_info = "result[3]"}, tensor<67xi32> {jax.result_info = "result[4]"}, tensor<67xi1> {jax.result_info = "result[5]"}, tensor<67xi32> {jax.result_info = "result[6]"}, tensor<67xi32> {jax.result_info = "result[7]"}, tensor<67xi64> {jax.result_info = "result[8]"}, tensor<67xi1> {jax.result_info = "result[9]"}) {
    %0 = stablehlo.add %arg0, %arg0 : tensor<67xui8>
    %1 = stablehlo.convert %0 : (tensor<67xui8>) -> tensor<67xi32>
    %2 = stablehlo.multiply %arg0, %arg0 : tensor<67xui8>
    %c = stablehlo.constant dense<4> : tensor<ui8>
    %3 = stablehlo.broadcast_in_dim %c, dims = [] : (tensor<ui8>) -> tensor<67xui8>
    %4 = stablehlo.shift_right_logical %2, %3 : tensor<67xui8>
    %5 = stablehlo.negate %arg0 : tensor<67xui8>
    %6 = stablehlo.convert %5 : (tensor<67xui8>) -> tensor<67xf32>
    %7 = stablehlo.multiply %arg1, %arg1 : tensor<67xi8>
    %8 = stablehlo.convert %7 : (tensor<67xi8>) -> tensor<67xi32>
    %9 = stablehlo.abs %arg1 : tensor<67xi8>
    %10 = stablehlo.convert %9 : (tensor<67xi8>) -> tensor<67xi32>
    %c_0 = stablehlo.constant dense<1> : tensor<i32>
    %11 = stablehlo.broadcast_in_dim %c_0, dims = [] : (tensor<i32>) -> tensor<67xi32>
    %12 = stablehlo.add %arg2, %11 : tensor<67xi32>
    %13 = stablehlo.compare GT, %12, %arg2, SIGNED : (tensor<67xi32>, tensor<67xi32>) -> tensor<67xi1>
    %14 = stablehlo.abs %arg2 : tensor<67xi32>
    %c_1 = stablehlo.constant dense<2> : tensor<i32>
    %15 = stablehlo.broadcast_in_dim %c_1, dims = [] : (tensor<i32>) -> tensor<67xi32>
    %16 = stablehlo.multiply %arg2, %15 : tensor<67xi32>
    %c_2 = stablehlo.constant dense<1> : tensor<i32>
    %17 = stablehlo.broadcast_in_dim %c_2, dims = [] : (tensor<i32>) -> tensor<67xi32>
    %18 = stablehlo.shift_right_arithmetic %16, %17 : tensor<67xi32>
    %19 = stablehlo.add %arg2, %arg2 : tensor<67xi32>
    %20 = stablehlo.convert %19 : (tensor<67xi32>) -> tensor<67xi64>
    %c_3 = stablehlo.constant dense<100> : tensor<ui8>
    %21 = stablehlo.broadcast_in_dim %c_3, dims = [] : (tensor<ui8>) -> tensor<67xui8>
    %22 = stablehlo.compare GT, %arg0, %21, UNSIGNED : (tensor<67xui8>, tensor<67xui8>) -> tensor<67xi1>
    return %1, %4, %6, %8, %10, %13, %14, %18, %20, %22 : tensor<67xi32>, tensor<67xui8>, tensor<67xf32>, tensor<67xi32>, tensor<67xi32>, tensor<67xi1>, tensor<67xi32>, tensor<67xi32>, tensor<67xi64>, tensor<67xi1>
  }
}
