package host

import (
	"os"
	"testing"

	"github.com/xdplb/xdplb/lab"
	"github.com/xdplb/xdplb/lab/labtest"
)

func TestMain(m *testing.M) {
	lab.Main()
	os.Exit(m.Run())
}

func TestALongListOfReservedPortsIsReadWhole(t *testing.T) {
	var written, read portSet
	for port := 40000; port < 44000; port += 2 {
		written[port] = true
	}
	machine := labtest.Must(labtest.New(t).AddHost(lab.HostConfig{Name: "node"}))(t)
	labtest.Check(t, machine.Do(func() (err error) {
		if err = written.write(reservedPortsPath); err == nil {
			read, err = readPortSet(reservedPortsPath)
		}
		return err
	}))
	if read != written {
		t.Error("the ports that were read are not those that were written")
	}
}
