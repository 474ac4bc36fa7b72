AC_INIT([one], [1])
AM_INIT_AUTOMAKE([foreign])
AC_PROG_CC
LT_INIT([disable-static])
PKG_CHECK_MODULES([ZLIB], [zlib])
AC_CONFIG_FILES([Makefile one.pc])
AC_OUTPUT
