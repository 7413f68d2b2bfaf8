// Compares a kernel's parameters with their declaration on the host, which appends uses of these macros to its source.
#pragma once

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;
template <class T> constexpr bool points_to_pointer = false;
template <class T> constexpr bool points_to_pointer<T**> = true;

// NVRTC has no offsetof. __INTADDR__ is its way to take such an address as a constant.
#define ADDRESS_OF(Struct, member) &((Struct*)0)->member
#define ASSERT_OFFSET(Struct, member, offset)                                     \
  static_assert((unsigned long)__INTADDR__(ADDRESS_OF(Struct, member)) == offset, \
                "the host declares " #member " at byte " #offset)
#define ASSERT_SIZE(Struct, size) static_assert(sizeof(Struct) == size, "the host declares " #size " bytes of " #Struct)
#define ASSERT_POINTER(member, offset)      \
  ASSERT_OFFSET(Arguments, member, offset); \
  static_assert(points_to_pointer<decltype(ADDRESS_OF(Arguments, member))>, "the host declares " #member " a pointer")
#define ASSERT_NUMBER(member, Type, offset) \
  ASSERT_OFFSET(Arguments, member, offset); \
  static_assert(same_type<decltype(ADDRESS_OF(Arguments, member)), Type*>, "the host declares " #member " as " #Type)
