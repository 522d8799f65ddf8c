// Error-free addition, a compensated-sum loop and rounding by adding then subtracting a big literal all
// depend on additions not being regrouped.
// rtol=0.0 atol=0.0 signed_zero=false
module @jit__lambda attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<37xf32>, %arg1: tensor<37xf32>, %arg2: tensor<301xf32>) -> (tensor<37xf32> {jax.result_info = "result[0]"}, tensor<37xf32> {jax.result_info = "result[1]"}, tensor<f32> {jax.result_info = "result[2]"}, tensor<f32> {jax.result_info = "result[3]"}, tensor<37xf32> {jax.result_info = "result[4]"}) {
    %0 = stablehlo.add %arg0, %arg1 : tensor<37xf32>
    %1 = stablehlo.subtract %0, %arg0 : tensor<37xf32>
    %2 = stablehlo.subtract %0, %1 : tensor<37xf32>
    %3 = stablehlo.subtract %arg0, %2 : tensor<37xf32>
    %4 = stablehlo.subtract %arg1, %1 : tensor<37xf32>
    %5 = stablehlo.add %3, %4 : tensor<37xf32>
    %6 = stablehlo.add %arg0, %arg1 : tensor<37xf32>
    %7 = stablehlo.subtract %6, %arg0 : tensor<37xf32>
    %cst = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %cst_0 = stablehlo.constant dense<0.000000e+00> : tensor<f32>
    %c = stablehlo.constant dense<0> : tensor<i64>
    %8:4 = stablehlo.while(%iterArg = %arg2, %iterArg_3 = %c, %iterArg_4 = %cst, %iterArg_5 = %cst_0) : tensor<301xf32>, tensor<i64>, tensor<f32>, tensor<f32>
    cond {
      %c_6 = stablehlo.constant dense<301> : tensor<i64>
      %13 = stablehlo.compare LT, %iterArg_3, %c_6, SIGNED : (tensor<i64>, tensor<i64>) -> tensor<i1>
      stablehlo.return %13 : tensor<i1>
    } do {
      %13 = func.call @dynamic_index_in_dim(%iterArg, %iterArg_3) : (tensor<301xf32>, tensor<i64>) -> tensor<f32>
      %14:2 = func.call @closed_call(%iterArg_4, %iterArg_5, %13) : (tensor<f32>, tensor<f32>, tensor<f32>) -> (tensor<f32>, tensor<f32>)
      %c_6 = stablehlo.constant dense<1> : tensor<i64>
      %15 = stablehlo.add %iterArg_3, %c_6 : tensor<i64>
      stablehlo.return %iterArg, %15, %14#0, %14#1 : tensor<301xf32>, tensor<i64>, tensor<f32>, tensor<f32>
    }
    %cst_1 = stablehlo.constant dense<0x4B400000> : tensor<f32>
    %9 = stablehlo.broadcast_in_dim %cst_1, dims = [] : (tensor<f32>) -> tensor<37xf32>
    %10 = stablehlo.add %arg1, %9 : tensor<37xf32>
    %cst_2 = stablehlo.constant dense<0x4B400000> : tensor<f32>
    %11 = stablehlo.broadcast_in_dim %cst_2, dims = [] : (tensor<f32>) -> tensor<37xf32>
    %12 = stablehlo.subtract %10, %11 : tensor<37xf32>
    return %5, %7, %8#2, %8#3, %12 : tensor<37xf32>, tensor<37xf32>, tensor<f32>, tensor<f32>, tensor<37xf32>
  }
  func.func private @dynamic_index_in_dim(%arg0: tensor<301xf32>, %arg1: tensor<i64>) -> tensor<f32> {
    %0 = stablehlo.dynamic_slice %arg0, %arg1, sizes = [1] : (tensor<301xf32>, tensor<i64>) -> tensor<1xf32>
    %1 = stablehlo.reshape %0 : (tensor<1xf32>) -> tensor<f32>
    return %1 : tensor<f32>
  }
  func.func private @closed_call(%arg0: tensor<f32>, %arg1: tensor<f32>, %arg2: tensor<f32>) -> (tensor<f32>, tensor<f32>) {
    %0 = stablehlo.subtract %arg2, %arg1 : tensor<f32>
    %1 = stablehlo.add %arg0, %0 : tensor<f32>
    %2 = stablehlo.subtract %1, %arg0 : tensor<f32>
    %3 = stablehlo.subtract %2, %0 : tensor<f32>
    return %1, %3 : tensor<f32>, tensor<f32>
  }
}
