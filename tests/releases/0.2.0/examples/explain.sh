cat > server.log <<'END'
tray-1: (Worker_TP2 pid=72) RuntimeError: cuMulticastCreate failed: CUDA_ERROR_NOT_SUPPORTED
tray-1: (Worker_TP0 pid=70) Watchdog caught collective operation timeout
tray-1: (Worker_TP1 pid=71) Watchdog caught collective operation timeout
END
fiar explain server.log

echo 'Buffer: 698368 bytes, Required: 802816 bytes.' > server.log
fiar explain server.log --tp 8 --hidden 7168
