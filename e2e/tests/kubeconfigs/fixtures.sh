#!/bin/sh
# Makes certificates, keys, tokens and plugins of the kinds that users have. It needs ca.crt and ca.key.
set -eu

# Signs a certificate for NAME.key, with no extensions. OpenSSL 3.2 and later would add some unless told not to.
sign() {
    version=$(openssl req -help 2>&1 | grep -o -- -x509v1 || true)
    openssl req -new -key "$1.key" -subj "${2:-/CN=alice}" -out "$1.csr"
    if [ -n "$version" ]; then
        openssl req -config /dev/null -x509v1 -in "$1.csr" -CA ca.crt -CAkey ca.key -out "$1.crt"
    else
        openssl x509 -req -in "$1.csr" -CA ca.crt -CAkey ca.key -out "$1.crt"
    fi
    openssl x509 -in "$1.crt" -noout -text | grep -q 'Version: 1'
}

# This writes an EC PARAMETERS block before the key.
openssl ecparam -genkey -name prime256v1 -out alice.key
openssl genrsa -traditional -out pkcs1.key 2048
openssl genrsa -out rsa1024.key 1024
openssl ecparam -genkey -noout -name secp384r1 -out p384.key
openssl ecparam -genkey -noout -name secp521r1 -out p521.key
openssl genpkey -algorithm ed25519 -out ed25519.key
for name in alice pkcs1 rsa1024 p384 p521 ed25519; do sign "$name"; done
for name in admin kubelet; do cp alice.key "$name.key"; done
sign admin /O=system:masters/CN=admin
sign kubelet /O=system:nodes/CN=system:node:node-1

openssl pkey -in alice.key | sed 's/PRIVATE KEY/RSA PRIVATE KEY/' >mislabelled.key
openssl pkey -in alice.key -aes128 -passout pass:secret -out encrypted.key
openssl req -x509 -key alice.key -subj /CN=front -addext subjectAltName=DNS:front.example -out self-signed.crt
openssl x509 -in ca.crt -outform der -out ca.der
cat alice.key alice.crt >combined.pem
sed 's/$/\r/' combined.pem >crlf.pem
sed '1s/^/# /' ca.crt | cat self-signed.crt - >commented-out.crt
{
    printf '# Caf\351\n-----BEGIN CERTIFICATE-----\nnot base64\n-----END CERTIFICATE-----\n'
    printf -- '-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n'
    openssl x509 -in self-signed.crt -text
    cat ca.crt
} >bundle.crt

printf 'bobs-token,bob,1\ncarols-token,carol,2\nroots-token,root,3,system:masters\n' >tokens.csv
echo bobs-token >token

mkdir -p bin home/.kube
cat >bin/plugin <<'END'
#!/bin/sh
# Prints the status in its first argument, unless what it is told lacks the text in EXPECTED.
case $KUBERNETES_EXEC_INFO in *"${EXPECTED:-}"*) ;; *) exit 3 ;; esac
printf '{"apiVersion": "client.authentication.k8s.io/%s", "kind": "ExecCredential", "status": %s}' "${VERSION:-v1}" "$1"
END
chmod +x bin/plugin
