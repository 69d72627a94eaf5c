//go:build unix

package chaos_test

import (
	"io"
	"net"
	"sync"
	"testing"
)

// proxy passes TCP on to an API server. While its gate is locked it holds every byte back, and delivers
// them all, late, afterwards.
type proxy struct {
	address string
	gate    sync.RWMutex
}

func startProxy(t *testing.T, server string) *proxy {
	t.Helper()
	listener, err := (&net.ListenConfig{}).Listen(t.Context(), "tcp", "127.0.0.1:0")
	must(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	p := &proxy{address: listener.Addr().String()}
	go func() {
		for {
			in, err := listener.Accept()
			if err != nil {
				return
			}
			out, err := (&net.Dialer{}).DialContext(t.Context(), "tcp", server)
			if err != nil {
				_ = in.Close()
				continue
			}
			go p.pipe(in, out)
			go p.pipe(out, in)
		}
	}()
	return p
}

func (p *proxy) pipe(to, from net.Conn) {
	defer to.Close()
	_, _ = io.Copy(gated{to, &p.gate}, from)
}

type gated struct {
	io.Writer
	gate *sync.RWMutex
}

func (g gated) Write(b []byte) (int, error) {
	g.gate.RLock()
	g.gate.RUnlock() //nolint:staticcheck // It only waits for the gate to open.
	return g.Writer.Write(b)
}
