"""What compiled code needs to run in this process: loader, call path, threads and result memory."""
