// log(exp x), sqrt(x*x), exp(log x) and exp(a)*exp(b) must keep the overflow, underflow or NaN of their
// float32 intermediates.
// rtol=2e-05 atol=1e-06 signed_zero=false
module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<67xf32>, %arg1: tensor<67xf32>) -> (tensor<67xf32> {jax.result_info = "result[0]"}, tensor<67xf32> {jax.result_info = "result[1]"}, tensor<67xf32> {jax.result_info = "result[2]"}, tensor<67xf32> {jax.result_info = "result[3]"}) {
    %0 = stablehlo.exponential %arg0 : tensor<67xf32>
    %1 = stablehlo.log %0 : tensor<67xf32>
    %2 = stablehlo.multiply %arg1, %arg1 : tensor<67xf32>
    %3 = stablehlo.sqrt %2 : tensor<67xf32>
    %4 = stablehlo.log %arg0 : tensor<67xf32>
    %5 = stablehlo.exponential %4 : tensor<67xf32>
    %6 = stablehlo.exponential %arg0 : tensor<67xf32>
    %7 = stablehlo.negate %arg0 : tensor<67xf32>
    %8 = stablehlo.exponential %7 : tensor<67xf32>
    %9 = stablehlo.multiply %6, %8 : tensor<67xf32>
    return %1, %3, %5, %9 : tensor<67xf32>, tensor<67xf32>, tensor<67xf32>, tensor<67xf32>
  }
}
