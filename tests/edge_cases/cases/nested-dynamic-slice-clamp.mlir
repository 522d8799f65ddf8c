// Each dynamic slice or update clamps its own start, so nested ones cannot be merged by adding the offsets,
// even for extreme starts.
// rtol=0.0 atol=0.0 signed_zero=false
module @jit_f attributes {mhlo.num_partitions = 1 : i32, mhlo.num_replicas = 1 : i32} {
  func.func public @main(%arg0: tensor<23xi32>, %arg1: tensor<3xi32>, %arg2: tensor<7x2xi32>) -> (tensor<7x3xi32> {jax.result_info = "result[0]"}, tensor<7x23xi32> {jax.result_info = "result[1]"}) {
    %0 = stablehlo.slice %arg2 [0:1, 0:1] : (tensor<7x2xi32>) -> tensor<1x1xi32>
    %1 = stablehlo.reshape %0 : (tensor<1x1xi32>) -> tensor<i32>
    %2 = stablehlo.slice %arg2 [0:1, 1:2] : (tensor<7x2xi32>) -> tensor<1x1xi32>
    %3 = stablehlo.reshape %2 : (tensor<1x1xi32>) -> tensor<i32>
    %4 = stablehlo.dynamic_slice %arg0, %1, sizes = [11] : (tensor<23xi32>, tensor<i32>) -> tensor<11xi32>
    %5 = stablehlo.dynamic_slice %4, %3, sizes = [3] : (tensor<11xi32>, tensor<i32>) -> tensor<3xi32>
    %6 = stablehlo.dynamic_slice %arg0, %1, sizes = [11] : (tensor<23xi32>, tensor<i32>) -> tensor<11xi32>
    %7 = stablehlo.dynamic_update_slice %6, %arg1, %3 : (tensor<11xi32>, tensor<3xi32>, tensor<i32>) -> tensor<11xi32>
    %8 = stablehlo.dynamic_update_slice %arg0, %7, %1 : (tensor<23xi32>, tensor<11xi32>, tensor<i32>) -> tensor<23xi32>
    %9 = stablehlo.slice %arg2 [1:2, 0:1] : (tensor<7x2xi32>) -> tensor<1x1xi32>
    %10 = stablehlo.reshape %9 : (tensor<1x1xi32>) -> tensor<i32>
    %11 = stablehlo.slice %arg2 [1:2, 1:2] : (tensor<7x2xi32>) -> tensor<1x1xi32>
    %12 = stablehlo.reshape %11 : (tensor<1x1xi32>) -> tensor<i32>
    %13 = stablehlo.dynamic_slice %arg0, %10, sizes = [11] : (tensor<23xi32>, tensor<i32>) -> tensor<11xi32>
    %14 = stablehlo.dynamic_slice %13, %12, sizes = [3] : (tensor<11xi32>, tensor<i32>) -> tensor<3xi32>
    %15 = stablehlo.dynamic_slice %arg0, %10, sizes = [11] : (tensor<23xi32>, tensor<i32>) -> tensor<11xi32>
    %16 = stablehlo.dynamic_update_slice %15, %arg1, %12 : (tensor<11xi32>, tensor<3xi32>, tensor<i32>) -> tensor<11xi32>
    %17 = stablehlo.dynamic_update_slice %arg0, %16, %10 : (tensor<23xi32>, tensor<11xi32>, tensor<i32>) -> tensor<23xi32>
    %18 = stablehlo.slice %arg2 [2:3, 0:1] : (tensor<7x2xi32>) -> tensor<1x1xi32>
    %19 = stablehlo.reshape %18 : (tensor<1x1xi32>) -> tensor<i32>
    %20 = stablehlo.slice %arg2 [2:3, 1:2] : (tensor<7x2xi32>) -> tensor<1x1xi32>
    %21 = stablehlo.reshape %20 : (tensor<1x1xi32>) -> tensor<i32>
    %22 = stablehlo.dynamic_slice %arg0, %19, sizes = [11] : (tensor<23xi32>, tensor<i32>) -> tensor<11xi32>
    %23 = stablehlo.dynamic_slice %22, %21, sizes = [3] : (tensor<11xi32>, tensor<i32>) -> tensor<3xi32>
    %24 = stablehlo.dynamic_slice %arg0, %19, sizes = [11] : (tensor<23xi32>, tensor<i32>) -> tensor<11xi32>
    %25 = stablehlo.dynamic_update_slice %24, %arg1, %21 : (tensor<11xi32>, tensor<3xi32>, tensor<i32>) -> tensor<11xi32>
    %26 = stablehlo.dynamic_update_slice %arg0, %25, %19 : (tensor<23xi32>, tensor<11xi32>, tensor<i32>) -> tensor<23xi32>
    %27 = stablehlo.slice %arg2 [3:4, 0:1] : (tensor<7x2xi32>) -> tensor<1x1xi32>
    %28 = stablehlo.reshape %27 : (tensor<1x1xi32>) -> tensor<i32>
    %29 = stablehlo.slice %arg2 [3:4, 1:2] : (tensor<7x2xi32>) -> tensor<1x1xi32>
    %30 = stablehlo.reshape %29 : (tensor<1x1xi32>) -> tensor<i32>
    %31 = stablehlo.dynamic_slice %arg0, %28, sizes = [11] : (tensor<23xi32>, tensor<i32>) -> tensor<11xi32>
    %32 = stablehlo.dynamic_slice %31, %30, sizes = [3] : (tensor<11xi32>, tensor<i32>) -> tensor<3xi32>
    %33 = stablehlo.dynamic_slice %arg0, %28, sizes = [11] : (tensor<23xi32>, tensor<i32>) -> tensor<11xi32>
    %34 = stablehlo.dynamic_update_slice %33, %arg1, %30 : (tensor<11xi32>, tensor<3xi32>, tensor<i32>) -> tensor<11xi32>
    %35 = stablehlo.dynamic_update_slice %arg0, %34, %28 : (tensor<23xi32>, tensor<11xi32>, tensor<i32>) -> tensor<23xi32>
    %36 = stablehlo.slice %arg2 [4:5, 0:1] : (tensor<7x2xi32>) -> tensor<1x1xi32>
    %37 = stablehlo.reshape %36 : (tensor<1x1xi32>) -> tensor<i32>
    %38 = stablehlo.slice %arg2 [4:5, 1:2] : (tensor<7x2xi32>) -> tensor<1x1xi32>
    %39 = stablehlo.reshape %38 : (tensor<1x1xi32>) -> tensor<i32>
    %40 = stablehlo.dynamic_slice %arg0, %37, sizes = [11] : (tensor<23xi32>, tensor<i32>) -> tensor<11xi32>
    %41 = stablehlo.dynamic_slice %40, %39, sizes = [3] : (tensor<11xi32>, tensor<i32>) -> tensor<3xi32>
    %42 = stablehlo.dynamic_slice %arg0, %37, sizes = [11] : (tensor<23xi32>, tensor<i32>) -> tensor<11xi32>
    %43 = stablehlo.dynamic_update_slice %42, %arg1, %39 : (tensor<11xi32>, tensor<3xi32>, tensor<i32>) -> tensor<11xi32>
    %44 = stablehlo.dynamic_update_slice %arg0, %43, %37 : (tensor<23xi32>, tensor<11xi32>, tensor<i32>) -> tensor<23xi32>
    %45 = stablehlo.slice %arg2 [5:6, 0:1] : (tensor<7x2xi32>) -> tensor<1x1xi32>
    %46 = stablehlo.reshape %45 : (tensor<1x1xi32>) -> tensor<i32>
    %47 = stablehlo.slice %arg2 [5:6, 1:2] : (tensor<7x2xi32>) -> tensor<1x1xi32>
    %48 = stablehlo.reshape %47 : (tensor<1x1xi32>) -> tensor<i32>
    %49 = stablehlo.dynamic_slice %arg0, %46, sizes = [11] : (tensor<23xi32>, tensor<i32>) -> tensor<11xi32>
    %50 = stablehlo.dynamic_slice %49, %48, sizes = [3] : (tensor<11xi32>, tensor<i32>) -> tensor<3xi32>
    %51 = stablehlo.dynamic_slice %arg0, %46, sizes = [11] : (tensor<23xi32>, tensor<i32>) -> tensor<11xi32>
    %52 = stablehlo.dynamic_update_slice %51, %arg1, %48 : (tensor<11xi32>, tensor<3xi32>, tensor<i32>) -> tensor<11xi32>
    %53 = stablehlo.dynamic_update_slice %arg0, %52, %46 : (tensor<23xi32>, tensor<11xi32>, tensor<i32>) -> tensor<23xi32>
    %54 = stablehlo.slice %arg2 [6:7, 0:1] : (tensor<7x2xi32>) -> tensor<1x1xi32>
    %55 = stablehlo.reshape %54 : (tensor<1x1xi32>) -> tensor<i32>
    %56 = stablehlo.slice %arg2 [6:7, 1:2] : (tensor<7x2xi32>) -> tensor<1x1xi32>
    %57 = stablehlo.reshape %56 : (tensor<1x1xi32>) -> tensor<i32>
    %58 = stablehlo.dynamic_slice %arg0, %55, sizes = [11] : (tensor<23xi32>, tensor<i32>) -> tensor<11xi32>
    %59 = stablehlo.dynamic_slice %58, %57, sizes = [3] : (tensor<11xi32>, tensor<i32>) -> tensor<3xi32>
    %60 = stablehlo.dynamic_slice %arg0, %55, sizes = [11] : (tensor<23xi32>, tensor<i32>) -> tensor<11xi32>
    %61 = stablehlo.dynamic_update_slice %60, %arg1, %57 : (tensor<11xi32>, tensor<3xi32>, tensor<i32>) -> tensor<11xi32>
    %62 = stablehlo.dynamic_update_slice %arg0, %61, %55 : (tensor<23xi32>, tensor<11xi32>, tensor<i32>) -> tensor<23xi32>
    %63 = stablehlo.broadcast_in_dim %5, dims = [1] : (tensor<3xi32>) -> tensor<1x3xi32>
    %64 = stablehlo.broadcast_in_dim %14, dims = [1] : (tensor<3xi32>) -> tensor<1x3xi32>
    %65 = stablehlo.broadcast_in_dim %23, dims = [1] : (tensor<3xi32>) -> tensor<1x3xi32>
    %66 = stablehlo.broadcast_in_dim %32, dims = [1] : (tensor<3xi32>) -> tensor<1x3xi32>
    %67 = stablehlo.broadcast_in_dim %41, dims = [1] : (tensor<3xi32>) -> tensor<1x3xi32>
    %68 = stablehlo.broadcast_in_dim %50, dims = [1] : (tensor<3xi32>) -> tensor<1x3xi32>
    %69 = stablehlo.broadcast_in_dim %59, dims = [1] : (tensor<3xi32>) -> tensor<1x3xi32>
    %70 = stablehlo.concatenate %63, %64, %65, %66, %67, %68, %69, dim = 0 : (tensor<1x3xi32>, tensor<1x3xi32>, tensor<1x3xi32>, tensor<1x3xi32>, tensor<1x3xi32>, tensor<1x3xi32>, tensor<1x3xi32>) -> tensor<7x3xi32>
    %71 = stablehlo.broadcast_in_dim %8, dims = [1] : (tensor<23xi32>) -> tensor<1x23xi32>
    %72 = stablehlo.broadcast_in_dim %17, dims = [1] : (tensor<23xi32>) -> tensor<1x23xi32>
    %73 = stablehlo.broadcast_in_dim %26, dims = [1] : (tensor<23xi32>) -> tensor<1x23xi32>
    %74 = stablehlo.broadcast_in_dim %35, dims = [1] : (tensor<23xi32>) -> tensor<1x23xi32>
    %75 = stablehlo.broadcast_in_dim %44, dims = [1] : (tensor<23xi32>) -> tensor<1x23xi32>
    %76 = stablehlo.broadcast_in_dim %53, dims = [1] : (tensor<23xi32>) -> tensor<1x23xi32>
    %77 = stablehlo.broadcast_in_dim %62, dims = [1] : (tensor<23xi32>) -> tensor<1x23xi32>
    %78 = stablehlo.concatenate %71, %72, %73, %74, %75, %76, %77, dim = 0 : (tensor<1x23xi32>, tensor<1x23xi32>, tensor<1x23xi32>, tensor<1x23xi32>, tensor<1x23xi32>, tensor<1x23xi32>, tensor<1x23xi32>) -> tensor<7x23xi32>
    return %70, %78 : tensor<7x3xi32>, tensor<7x23xi32>
  }
}
