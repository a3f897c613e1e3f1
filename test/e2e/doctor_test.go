package e2e

import (
	"os"
	"testing"

	"offing/internal/testutil/mirrortest"
	"offing/internal/testutil/testtool"
	"offing/internal/testutil/texttest"
)

func TestDoctor_ResultAppearsOnMachinesPage(t *testing.T) {
	testtool.RequireProgram(t, "npm")
	m, shell := mirrortest.New(t), mirrortest.NewShell(t)
	m.Start("")
	shell.Setenv("OFFING_SERVER", m.URL)
	shell.Setenv("OFFING_TOKEN", m.CreateToken("ana", "default"))
	assertResult(t, shell.Run(mirrortest.GetBinary(t), "doctor"), 1, "npm")
	host, _ := os.Hostname()
	texttest.AssertContains(t, string(m.Get("/dashboard/machines", "Authorization", mirrortest.AdminToken).Body), host, "bypassed", "ana")
}
