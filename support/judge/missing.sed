# Picks the CUDA headers and names that g++ did not know out of its errors: " name (my.cu:12)".
s/^([^:]*\/)?([^:]*:[0-9]+):.*fatal error: ([^:]*): No such file.*/ <\3> (\2)/
/error: .*(declared|name a type|namespace-name|declaration|no arguments|not a member)/{
s/^([^:]*\/)?([^:]*:[0-9]+):[^']*'([^']*)'.*/ \3 (\2)/
}
/^ (<(cu|coop|thrust|nv|torch|ATen)|__|cu(da)?[A-Z]|CU|atomic|make_|tex)[^ ]* \([^ ]*:[0-9]+\)$/p
