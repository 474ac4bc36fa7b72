# It has its own mind on flags, and on the compiler.
override CC = /usr/bin/gcc
override CFLAGS = -O3 -flto -fPIC -pipe -fdata-sections -Werror -Wall

libword.so: word.o
	$(CC) $(CFLAGS) -s -shared -o $@ $^

install:
	install -Ds libword.so $(out)/lib/libword.so
	install -Dm644 word.h $(out)/include/word.h
