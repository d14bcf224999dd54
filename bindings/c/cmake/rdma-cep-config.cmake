# find_package(rdma-cep) gives the targets rdma-cep::rcep and rdma-cep::rcep-static.
if(NOT TARGET rdma-cep::rcep)
  get_filename_component(rcep_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

  add_library(rdma-cep::rcep SHARED IMPORTED)
  set_target_properties(rdma-cep::rcep PROPERTIES
    IMPORTED_LOCATION "${rcep_prefix}/lib/librcep.so.0"
    IMPORTED_SONAME librcep.so.0
    INTERFACE_INCLUDE_DIRECTORIES "${rcep_prefix}/include")

  add_library(rdma-cep::rcep-static STATIC IMPORTED)
  set_target_properties(rdma-cep::rcep-static PROPERTIES
    IMPORTED_LOCATION "${rcep_prefix}/lib/librcep.a"
    INTERFACE_INCLUDE_DIRECTORIES "${rcep_prefix}/include"
    INTERFACE_LINK_LIBRARIES "pthread;dl;m")

  unset(rcep_prefix)
endif()
