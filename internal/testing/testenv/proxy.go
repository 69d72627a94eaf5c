package testenv

import (
	"io"
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// A Proxy passes TCP on to a server on loopback.
type Proxy struct {
	Address string
	// While Gate is locked the Proxy holds every byte back. It delivers them all, late, afterwards.
	Gate sync.RWMutex

	era atomic.Int32 // a connection carries bytes only in the era in which it was opened
}

// StartProxy starts a Proxy that lasts until the test ends.
func StartProxy(tb testing.TB, server string) *Proxy {
	tb.Helper()
	listener, err := (&net.ListenConfig{}).Listen(tb.Context(), "tcp", "127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = listener.Close() })
	p := &Proxy{Address: listener.Addr().String()}
	go func() {
		for {
			in, err := listener.Accept()
			if err != nil {
				return
			}
			out, err := (&net.Dialer{}).DialContext(tb.Context(), "tcp", server)
			if err != nil {
				_ = in.Close()
				continue
			}
			go pipe(gated{in, p, p.era.Load()}, out)
			go pipe(gated{out, p, p.era.Load()}, in)
		}
	}()
	return p
}

// Silence has every open connection stay open and carry nothing, as if its server had lost power. New ones work.
func (p *Proxy) Silence() { p.era.Add(1) }

func pipe(to gated, from net.Conn) {
	defer to.Close()
	_, _ = io.Copy(to, from)
}

type gated struct {
	io.WriteCloser
	proxy *Proxy
	era   int32
}

func (g gated) Write(b []byte) (int, error) {
	g.proxy.Gate.RLock()
	g.proxy.Gate.RUnlock() //nolint:staticcheck // It only waits for the gate to open.
	if g.era != g.proxy.era.Load() {
		return len(b), nil
	}
	return g.WriteCloser.Write(b)
}
