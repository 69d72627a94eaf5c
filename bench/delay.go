package main

import (
	"net"
	"slices"
	"time"
)

// delayed returns a connection whose bytes reach conn, and come back from it, after d each way.
func delayed(conn net.Conn, d time.Duration) net.Conn {
	if d == 0 {
		return conn
	}
	near, far := net.Pipe()
	go carry(conn, far, d)
	go carry(far, conn, d)
	return near
}

// carry keeps reading while earlier bytes are on their way, as a long wire does.
func carry(to, from net.Conn, d time.Duration) {
	type chunk struct {
		data []byte
		due  time.Time
	}
	wire := make(chan chunk, 1024)
	go func() {
		defer to.Close()
		for c := range wire {
			time.Sleep(time.Until(c.due))
			_, _ = to.Write(c.data) // If it has closed, so will from.
		}
	}()
	defer close(wire)
	for buffer := make([]byte, 32<<10); ; {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		wire <- chunk{slices.Clone(buffer[:n]), time.Now().Add(d)}
	}
}
