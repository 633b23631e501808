# Makes each shared variable a reference to memory that the judge watches:
#     __shared__ float a[8], b;      static float (&a)[8] = Shared{"a"}, (&b) = Shared{"b"};
#     extern __shared__ float c[];   static float (&c)[] = Shared{"c"};
# The word __shared__ moves along the declaration, and marks the next name.
/^[^/]*__shared__/!b
:join
s|//.*||
/^[^;]*,[[:space:]]*$/{
N
bjoin
}
s/(extern|static) +((volatile +)?__shared__)/\2/g
s/__shared__ +(extern|static) /__shared__ /g
s/__shared__/static __shared__ /g
s/(alignas|__align__|__attribute__) *\(([^()]|\(([^()]|\([^()]*\))*\))*\)//g
:name
s/__shared__(([^;,<[]|<([^;<>]|<[^;<>]*>)*>)*[[:space:]*])([[:alpha:]_][[:alnum:]_]*)(( *\[[^];]*\])*) *([,;])/\1(\&\4)\5 = ::flash_judge::Shared{"\4"}\7__shared__ /
s/;__shared__ /;/
tname
